"""The lab as a pytest plugin: options, markers, and the fixtures `cluster` and `project`."""

from collections.abc import Generator, Iterator
from dataclasses import replace

import pytest

from tests.lab import SITES, Cluster, LabError, Project, Site, venvs
from tests.lab.cluster import feasible
from tests.lab.host import LAB
from tests.lab.skips import left_out

MARKERS = (
    "cluster: runs on a real SLURM cluster (all of tests/cluster)",
    "vm: runs on SLURM with cgroup v2, in qemu (all of tests/vm)",
    "core: also run on other releases of SLURM and Snakemake, and with OverMemoryKill",
    "cgroups: needs a cluster with cgroups, so it is skipped where the lab can make none",
    "cached_fs(seconds): the project lies behind a model of NFS's caches, of 30 s by default",
    "slow: takes long, so it starts early",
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

    def __init__(self, site: str, snakemake: str) -> None:
        self.default_site = SITES[site]
        self._snakemake = snakemake
        self._shared: dict[Site, Cluster] = {}
        self._failures: dict[Site, LabError] = {}

    def shared(self, site: Site) -> Cluster:
        site = feasible(site)
        if site.bare not in self._shared:
            self._shared[site.bare] = self.fresh(site.bare)
        self._shared[site.bare].equip(site)
        return self._shared[site.bare]

    def fresh(self, site: Site) -> Cluster:
        """A cluster for the caller to close. Without one, CI fails and a developer's run skips."""
        if site not in self._failures:
            try:
                return Cluster(site, self._snakemake, {"PYTHONPATH": str(LAB / "startup")})
            except LabError as error:
                self._failures[site] = error
        raise left_out(self._failures[site])

    def close(self) -> None:
        for cluster in self._shared.values():
            cluster.close()


@pytest.fixture(scope="session")
def clusters(request: pytest.FixtureRequest) -> Iterator[Clusters]:
    """For fixtures that outlive a test: `Project(clusters.shared(clusters.default_site))`."""
    options = request.config.option
    clusters = Clusters(*getattr(request, "param", None) or (options.site, options.snakemake))
    yield clusters
    clusters.close()


@pytest.fixture
def cluster(request: pytest.FixtureRequest, clusters: Clusters) -> Iterator[Cluster]:
    site, fresh = _wishes(request.node)
    if request.node.get_closest_marker("vm"):
        site = site or replace(SITES["vm"], suite=clusters.default_site.suite)
    site = site or clusters.default_site
    if marker := request.node.get_closest_marker("cached_fs"):
        site = replace(site, cached_fs=marker.args[0] if marker.args else 30)
    if request.node.get_closest_marker("cgroups"):
        site = replace(site, enforcement="cgroup")
        if feasible(site) != site:
            pytest.skip("needs cgroup v1 (`make test-vm` tests kernel kills on v2)")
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


@pytest.fixture
def quiet_node(cluster: Cluster) -> Iterator[None]:
    """Hide other tests' kills: without cgroup v2, any one puts a success in doubt."""
    on_each_node = "for pid in $(pgrep -x slurmd); do nsenter -m -r -t $pid {}; done".format
    cluster.admin("cp", "/proc/vmstat", "/vmstat")
    cluster.admin("sh", "-ec", on_each_node("mount --bind /vmstat /proc/vmstat"))
    yield
    cluster.admin("sh", "-c", on_each_node("umount /proc/vmstat"))


def _wishes(item: pytest.Item) -> tuple[Site | None, bool]:
    """The arguments of the test's `site` marker."""

    def arguments(site: Site | None = None, fresh: bool = False) -> tuple[Site | None, bool]:
        return site, fresh

    marker = item.get_closest_marker("site")
    return arguments(*marker.args, **marker.kwargs) if marker else arguments()
