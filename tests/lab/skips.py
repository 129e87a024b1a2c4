"""Tests that this machine cannot run: CI fails them, other runs skip them and say so at the end."""

from collections import Counter
from collections.abc import Generator

import pytest

from tests.lab.host import IN_CI, LabError, Unavailable, require_root


def left_out(error: LabError) -> BaseException:
    if IN_CI:
        return pytest.fail.Exception(str(error), pytrace=False)
    if isinstance(error, Unavailable):
        return pytest.skip.Exception(f"needs {error.args[0]}")
    return pytest.skip.Exception(f"needs a cluster that starts (see `make demo`)\n{error}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    try:
        if "clusters" in item.fixturenames:
            require_root()
        return (yield)
    except Unavailable as error:
        raise left_out(error) from None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    try:
        return (yield)
    except Unavailable as error:
        raise left_out(error) from None


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    reasons = Counter(
        report.longrepr[2].removeprefix("Skipped: ").removeprefix("needs ").partition("\n")[0]
        for report in terminalreporter.stats.get("skipped", ())
    )
    if reasons:
        parts = (f"{count} for want of {reason}" for reason, count in reasons.most_common())
        terminalreporter.write_line(f"Tests left out: {'; '.join(parts)}.", yellow=True)
