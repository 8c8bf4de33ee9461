"""Fixtures that every folder shares. Servers bind to 127.0.0.1, and nothing reports home.

Imports are lazy, so that tests/gpu runs on an image that has none of the pipeline's dependencies.
"""

import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tunelathe.environment import collect_garbage_rarely, configure_libraries
from tunelathe.hardware import gpu

for name in [name for name in os.environ if name.startswith(("AWS_", "PREFECT_", "TUNELATHE_"))]:
    del os.environ[name]
STARTUP = Path(__file__).parent / "support" / "startup"
PREFECT_HOME = tempfile.mkdtemp(prefix="prefect-")
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "PREFECT_HOME": PREFECT_HOME,
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "OMP_NUM_THREADS": "1",  # tiny models gain nothing from threads, and tests run side by side
    "PYTHONPATH": os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")])),
}
configure_libraries()
collect_garbage_rarely()
LONG_SHARES = 5
SHARED_FIXTURES = ("trained", "made", "finished", "prefect_server")


def pytest_unconfigure():
    shutil.rmtree(PREFECT_HOME, ignore_errors=True)


def pytest_addoption(parser):
    parser.addoption(
        "--long-share", type=lambda text: int(text, 0), metavar="N", help="Of the long tests, run only the Nth fifth."
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if (share := config.getoption("--long-share")) is not None:
        long = [item for item in items if item.get_closest_marker("long")]
        left_out = [item for place, item in enumerate(long) if (place - share) % LONG_SHARES]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]
    # Tests that need the same costly fixture go to one worker, which makes it once.
    for item in items:
        shared = [name for name in SHARED_FIXTURES if name in item.fixturenames]
        if shared and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(shared[0]))
    # Groups start first, so that the tests which wait on servers overlap with those that compute.
    items.sort(key=lambda item: not item.get_closest_marker("xdist_group"))


@pytest.fixture(autouse=True)
def _collect_only_new_garbage():
    """Or each collection would spend a second on all that earlier tests have imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNELATHE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(autouse=True)
def _forget_the_gpu():
    """A stand-in's nvidia-smi would otherwise name this machine's GPU for every later test in the process."""
    yield
    gpu.cache_clear()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A randomly initialised two-layer Llama with a ChatML template. Copy it before changing it."""
    from tests.support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture
def project(tmp_path, tiny_model):
    from tests.support import projects

    return projects.Project(tmp_path / "project", tiny_model)


@pytest.fixture(scope="module")
def builder_in_this_process():
    from tests.support.projects import building_here

    with building_here():
        yield


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from tests.support import services

    with services.s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """The s3:// address of a new, empty bucket, with the AWS_* variables set for it."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server.new_bucket()


@pytest.fixture(params=["folder", "s3"])
def store_url(request, tmp_path):
    return str(tmp_path / "store") if request.param == "folder" else f"{request.getfixturevalue('bucket')}/store"


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory):
    from tests.support import services

    with services.prefect_server(tmp_path_factory.mktemp("prefect")) as server:
        yield server


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, s3_server, tiny_model):
    from tests.support.cluster import Cluster

    cluster = Cluster(tmp_path_factory.mktemp("cluster"), s3_server, tiny_model)
    try:
        cluster.deploy()
        cluster.start_worker("general")
        cluster.start_worker("gpus")
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def prefect(prefect_server, monkeypatch):
    """Makes runs use the shared server instead of starting an embedded one each."""
    monkeypatch.setenv("PREFECT_API_URL", prefect_server.api_url)
    return prefect_server


@pytest.fixture
def local_runner():
    """For a test that only needs a recipe to be run: its steps are done without Prefect."""
    from tests.support.projects import running_locally

    with running_locally():
        yield
