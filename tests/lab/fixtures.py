"""The lab as a pytest plugin: options, markers, and the fixtures `cluster` and `project`."""

import os
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from tests.lab import SITES, Cluster, LabError, Project, Site, venvs
from tests.lab.cluster import feasible
from tests.lab.host import CHECKOUT

MARKERS = (
    "cluster: runs on a real SLURM cluster (all of tests/cluster)",
    "vm: runs on SLURM with cgroup v2, in qemu (all of tests/vm)",
    "core: also run on the other sites and on the oldest Snakemake, by `make test-matrix`",
    "cgroups: needs the kernel to enforce or measure memory; skipped under OverMemoryKill",
    "slow: left to `make test-slow`, to keep CI within its time",
    "site(site=None, fresh=False): run on this Site; with fresh=True, on a cluster of its own",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("lab", "the test cluster")
    group.addoption("--site", choices=SITES, default="trixie", help="the default cluster")
    group.addoption(
        "--snakemake", choices=venvs.SNAKEMAKES, default="locked", help="the Snakemake on it"
    )


def pytest_configure(config: pytest.Config) -> None:
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


def pytest_itemcollected(item: pytest.Item) -> None:
    for layer in ("cluster", "vm"):
        if item.path.is_relative_to(Path(CHECKOUT, "tests", layer)):
            item.add_marker(layer)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Show the job logs of a failed test: they vanish with the cluster."""
    report = yield
    project = getattr(item, "funcargs", {}).get("project")
    if report.failed and call.when == "call" and isinstance(project, Project):
        logs = project.job_logs()
        if logs and call.excinfo and logs not in str(call.excinfo.value):
            report.sections.append(("job logs", logs))
    return report


class Clusters:
    """The clusters of one pytest process, each started when first asked for."""

    def __init__(self, config: pytest.Config) -> None:
        self.default_site = SITES[config.getoption("--site")]
        self._snakemake = config.getoption("--snakemake")
        self._shared: dict[Site, Cluster] = {}
        self._failures: dict[Site, str] = {}

    def shared(self, site: Site) -> Cluster:
        if site not in self._shared:
            self._shared[site] = self.fresh(site)
        return self._shared[site]

    def fresh(self, site: Site) -> Cluster:
        """A cluster for the caller to close. Without one, CI fails and a developer's run skips."""
        if site not in self._failures:
            try:
                return Cluster(site, self._snakemake)
            except LabError as error:
                self._failures[site] = str(error)
        if os.environ.get("CI", "").lower() in ("true", "1"):
            pytest.fail(self._failures[site], pytrace=False)
        pytest.skip(self._failures[site])

    def close(self) -> None:
        for cluster in self._shared.values():
            cluster.close()


@pytest.fixture(scope="session")
def clusters(pytestconfig: pytest.Config) -> Iterator[Clusters]:
    """For fixtures that outlive a test: `Project(clusters.shared(clusters.default_site))`."""
    clusters = Clusters(pytestconfig)
    yield clusters
    clusters.close()


@pytest.fixture
def cluster(request: pytest.FixtureRequest, clusters: Clusters) -> Iterator[Cluster]:
    site, fresh = _wishes(request.node)
    in_vm = request.node.get_closest_marker("vm")
    site = site or (SITES["vm"] if in_vm else clusters.default_site)
    if request.node.get_closest_marker("cgroups") and feasible(site).enforcement != "cgroup":
        pytest.skip("needs memory cgroups, and this cluster has only OverMemoryKill")
    if fresh:
        with clusters.fresh(site) as cluster:
            yield cluster
    else:
        cluster = clusters.shared(site)
        yield cluster
        cluster.restore()
        cluster.reconfigure(
            slurm_conf=site.slurm_conf, cgroup_conf=site.cgroup_conf, job_submit=site.job_submit
        )


@pytest.fixture
def project(request: pytest.FixtureRequest, cluster: Cluster) -> Iterator[Project]:
    project = Project(cluster)
    yield project
    _, fresh = _wishes(request.node)
    if not fresh:  # a fresh cluster may be broken, and takes everything with it anyway
        project.close()


def _wishes(item: pytest.Item) -> tuple[Site | None, bool]:
    """The arguments of the test's `site` marker."""

    def arguments(site: Site | None = None, fresh: bool = False) -> tuple[Site | None, bool]:
        return site, fresh

    marker = item.get_closest_marker("site")
    return arguments(*marker.args, **marker.kwargs) if marker else arguments()
