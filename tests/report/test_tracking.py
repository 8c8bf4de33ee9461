"""MLflow's refusals, from its own client and database with no server between them."""

import sys

import pytest

from tunelathe.pipeline.records import RunRecord
from tunelathe.report.tracking import track
from tunelathe.site.model import Mlflow
from tunelathe.store.store import open_store


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def client(database, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.chdir(tmp_path)  # where it keeps artifacts
    return MlflowClient(database)


def tracked(client, name):
    return track(Mlflow.model_construct(uri=client.tracking_uri), open_store(), RunRecord(run="1", name=name))


def test_a_missing_package_for_artifacts_costs_only_the_summary(client, monkeypatch):
    experiment = client.create_experiment("on-s3", artifact_location="s3://artifacts/mlflow")
    monkeypatch.setitem(sys.modules, "boto3", None)

    (notice,) = tracked(client, "on-s3")

    assert notice.startswith("The run is in MLflow without its summary.json")
    assert "boto3" in notice and "mlflow-skinny" not in notice
    assert [run.info.status for run in client.search_runs([experiment])] == ["FINISHED"]


def test_a_deleted_experiment_is_named_with_its_remedies(client):
    client.delete_experiment(client.create_experiment("gone"))

    (notice,) = tracked(client, "gone")

    assert "'gone' was deleted there. Restore it, or set mlflow.experiment" in notice


def test_a_name_that_the_server_refuses_points_to_the_setting(client):
    (notice,) = tracked(client, "long" * 200)
    assert "Set mlflow.experiment to a name that the server takes" in notice


def test_a_run_that_loses_the_race_to_make_its_experiment_joins_it(client, tmp_path, monkeypatch):
    create = type(client).create_experiment

    def create_after_another(self, name):
        create(self, name, str(tmp_path))
        return create(self, name)

    monkeypatch.setattr(type(client), "create_experiment", create_after_another)

    assert tracked(client, "raced") == []
    assert len(client.search_runs([client.get_experiment_by_name("raced").experiment_id])) == 1
