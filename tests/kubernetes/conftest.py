import pytest

from tests.support.kubernetes.installation import installation


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory, tiny_model):
    """It must not outlive its tests: this process is in the cluster's network, where no other test's server is."""
    with installation(tmp_path_factory.mktemp("kubernetes"), tiny_model) as installed:
        yield installed
