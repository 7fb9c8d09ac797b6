import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import meshctl
from tests.agent.host import in_an_agent
from tests.labs.clusters import RoceLab, SlurmLab
from tests.labs.disks import SharedDisk
from tests.site import ROOT, Site

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Without a config, SLURM's commands would look for a controller by DNS.
os.environ["SLURM_CONF"] = os.devnull
for _name in [name for name in os.environ if name.startswith(("NCCL_", "MESHCTL_", "SLURM_JOB"))]:
    del os.environ[_name]


def require(reason):
    """Skip for a missing lab or tool, except in CI, where everything must be there."""
    if reason:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture
def needs():
    return require


@pytest.fixture
def on_host(tmp_path):
    return in_an_agent(tmp_path)


def _lab_of(item):
    """0 for none. A test can also choose its site by a parameter."""
    chosen = item.callspec.params.get("site") if hasattr(item, "callspec") else None
    wanted = {*item.fixturenames, chosen}
    return 2 if wanted & {"roce_lab", "roce"} else 1 if wanted & {"slurm_lab", "slurm"} else 0


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in filter(_lab_of, items):
        item.add_marker(pytest.mark.lab)
        item.add_marker(pytest.mark.timeout(900))
    for item in items:
        if "local" in item.fixturenames or item.get_closest_marker("long"):
            item.add_marker(pytest.mark.slow)
    items.sort(key=_lab_of)  # one lab at a time, after the quick tests


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when == "call":
        for site in (value for value in item.funcargs.values() if isinstance(value, Site)):
            report.sections.append(("the run", site.story()))
    return report


@pytest.fixture(scope="session")
def _labs():
    """The one lab that is up. Asking for another takes it down."""
    current = {}

    def lab(kind, nodes):
        require(kind.missing())
        if kind not in current:
            close()
            current[kind] = kind(nodes).__enter__()
        return current[kind]

    def close():
        while current:
            current.popitem()[1].__exit__()

    lab.close = close
    yield lab
    close()


@pytest.fixture
def slurm_lab(_labs):
    lab = _labs(SlurmLab, 6)
    lab.wait_idle()
    return lab


@pytest.fixture
def roce_lab(_labs):
    lab = _labs(RoceLab, 4)
    yield lab
    if "stopped" in lab("status"):
        _labs.close()
    else:
        lab("fault", "clear")


@pytest.fixture
def local(tmp_path, monkeypatch):
    site = Site(tmp_path)
    monkeypatch.setenv("MESHCTL_HOME", str(site.home))
    monkeypatch.chdir(tmp_path)
    yield site
    site.close()


@pytest.fixture
def slurm(slurm_lab):
    site = slurm_lab.site()
    yield site
    site.close()


@pytest.fixture
def disk(slurm):
    require(not (shutil.which("bindfs") and Path("/dev/fuse").exists()) and "no bindfs or FUSE")
    with SharedDisk(slurm) as shared:
        yield shared


@pytest.fixture
def roce(roce_lab):
    site = roce_lab.site()
    yield site
    site.guest = None
    site.close()


@pytest.fixture(scope="session")
def data():
    """Public captures that are not part of the project."""
    folder = Path(os.environ.get("CAPTURES", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no captures; set CAPTURES to their folder")
    return folder


@pytest.fixture(scope="module")
def shared_job(tmp_path_factory):
    """Two checked hosts on this machine, for tests that leave them as they found them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MESHCTL_HOME", str(tmp_path_factory.mktemp("home")))
        job = meshctl.LocalJob({"a": 2})
        job.apply()
    yield job
    job.kill()
