import pytest

from tests.support.kubernetes.installation import installation


@pytest.fixture(scope="package")
def kubernetes(tmp_path_factory, tiny_model):
    with installation(tmp_path_factory.mktemp("kubernetes"), tiny_model) as installed:
        yield installed
