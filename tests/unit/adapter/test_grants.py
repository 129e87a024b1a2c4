from dataclasses import replace

import pytest

from snakemake_executor_plugin_oomaware.adapter.launch import grant_for, scaled, with_grant
from snakemake_executor_plugin_oomaware.model.job import Request


class NamedList(dict):
    """Made as Snakemake's is, whose home differs between its versions."""

    def __init__(self, fromdict):
        super().__init__(fromdict)


def test_a_lone_job_sees_all_that_was_granted():
    asked = Request(node_mem_mb=400, runtime=5)

    grant = grant_for(asked, asked, Request(node_mem_mb=800, runtime=5, partition="big"))

    assert grant == {"mem_mb": 800, "runtime": 5, "slurm_partition": "big"}


def test_members_of_a_group_grow_in_step():
    asked, granted = Request(node_mem_mb=400, runtime=30), Request(node_mem_mb=1000, runtime=60)

    grant = grant_for(Request(node_mem_mb=100, runtime=10), asked, granted)

    assert grant == {"mem_mb": 250, "runtime": 20}


def test_memory_per_cpu_is_shown_both_ways():
    asked = Request(node_mem_mb=400, mem_per="cpu", cpus_per_task=4)

    grant = grant_for(asked, asked, replace(asked, node_mem_mb=800))

    assert grant == {"mem_mb": 800, "mem_mb_per_cpu": 200}


def test_a_job_on_the_sites_default_sees_memory_once_it_has_outgrown_that():
    assert grant_for(Request(), Request(), Request()) == {}
    assert grant_for(Request(), Request(), Request(node_mem_mb=1000)) == {"mem_mb": 1000}


def test_a_raise_while_pending_changes_only_memory():
    grant = {"mem_mb": 800, "mem_mb_per_cpu": 200, "runtime": 5}

    assert scaled(grant, 300, 200) == {"mem_mb": 1200, "mem_mb_per_cpu": 300, "runtime": 5}


@pytest.mark.parametrize(("before", "after"), [("400 MB", "800 MB"), ("400M", "800M"), (4, 4)])
def test_every_spelling_of_memory_follows_the_grant(before, after):
    written = NamedList({"mem_mb": 400, "mem_mib": 382, "mem": before, "own": 1})

    shown = with_grant(written, {"mem_mb": 800})

    assert shown == {"mem_mb": 800, "mem_mib": 763, "mem": after, "own": 1}
    assert written["mem_mb"] == 400


def test_memory_that_was_granted_as_asked_keeps_its_spelling():
    written = NamedList({"mem_mb": 4000, "mem": "4G"})

    assert with_grant(written, {"mem_mb": 4000}) == written
