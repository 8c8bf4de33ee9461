import pytest

from tests.support.models import save_tiny_encoder
from tests.support.projects import Project


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def project(tmp_path, encoder, local_runner):
    return Project(tmp_path / "project", encoder, train={"learning_rate": 1e-3})
