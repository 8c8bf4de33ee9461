import pytest

from tests.support.cluster import Cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, s3_server, tiny_model):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"), s3_server, tiny_model)
    try:
        cluster.deploy()
        cluster.start_worker("general")
        cluster.start_worker("gpus")
        yield cluster
    finally:
        cluster.close()
