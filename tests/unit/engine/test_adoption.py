"""What an earlier run's groups mean for a run that has dealt their members differently."""

import pytest

from snakemake_executor_plugin_oomaware.engine.adoption import Action, Adoption
from snakemake_executor_plugin_oomaware.engine.states import AttemptState
from snakemake_executor_plugin_oomaware.model.attempts import Cause, Identity
from snakemake_executor_plugin_oomaware.model.job import JobSpec, Request
from snakemake_executor_plugin_oomaware.store.journal import Journal, JournalEntry

RULE = Identity("work")


def group(members, **changed):
    return JobSpec(RULE, {}, definitions=dict.fromkeys(members, "as it was") | changed)


@pytest.fixture
def adoption(tmp_path):
    """The groups ab and cd are running."""
    journal = Journal(tmp_path / "earlier")
    journal.create()
    journal.opened(
        JournalEntry(
            name, RULE, 1, Request(), definitions=group(name).definitions, outputs=(*name,)
        )
        for name in ("ab", "cd")
    )
    adoption = Adoption([journal], {"earlier"})
    for attempt in adoption.of_dead_runs:
        attempt.move(AttemptState.SUBMITTED)
        attempt.allocation.was_alive = True
    return adoption


def end(adoption, *causes):
    for attempt, cause in zip(adoption.of_dead_runs, causes, strict=True):
        if cause is Cause.SUCCESS:
            adoption.succeeded.add(attempt)
        attempt.move(AttemptState.ENDED)


@pytest.mark.parametrize(
    ("job", "action", "tokens"),
    [
        (group("ba"), Action.ADOPT, ["ab"]),
        (group("ac"), Action.WAIT, ["ab", "cd"]),
        (group("abx"), Action.WAIT, ["ab"]),
        (group("ac", c="edited"), Action.CANCEL, ["cd"]),
        (group("xy"), Action.SUBMIT, []),
    ],
)
def test_running_work_is_cancelled_only_if_a_member_has_changed(adoption, job, action, tokens):
    decision = adoption.decide(job, ())

    assert (decision.action, [old.entry.token for old in decision.attempts]) == (action, tokens)


def test_members_that_the_old_groups_made_do_not_run_again(adoption):
    end(adoption, Cause.SUCCESS, Cause.SUCCESS)

    assert adoption.decide(group("ac"), ()).action is Action.ALREADY_DONE
    assert adoption.decide(group("bx"), ())[::2] == (Action.SUBMIT, ("b",))


def test_members_of_an_old_group_that_failed_do(adoption):
    end(adoption, Cause.SUCCESS, Cause.FAILED)

    assert adoption.decide(group("ac"), ())[::2] == (Action.SUBMIT, ("a",))
