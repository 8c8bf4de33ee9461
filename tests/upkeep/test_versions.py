"""`gc --versions` and `remove`, on a recipe that is trained again every night."""

import shutil
from types import SimpleNamespace

import pytest

import tunelathe
from tests.support.projects import Project, command, document, ran, rows, running_locally, steps, write_jsonl
from tunelathe.store.blobs import blob_name
from tunelathe.store.registry import read_log
from tunelathe.store.store import open_store

SETTINGS = {
    "engines": [{"backend": "onnx", "quantization": "none"}],
    "benchmark": {"concurrency": [], "score_base": False},
    "gate": {"margin": 0.5},
}
NIGHTS = 6


def blob_bytes(store):
    return sum(stat.size for stat in store.storage.walk("blobs").values())


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny_model):
    """Each night adds rows, promotes, and runs `gc --versions 3`. No version beats the first, the gate's reference."""
    folder = tmp_path_factory.mktemp("nights")
    project = Project(folder / "project", tiny_model, **SETTINGS)
    store, results, sizes = folder / "store", [], []
    with pytest.MonkeyPatch.context() as patch, running_locally():
        patch.setenv("TUNELATHE_HOME", str(folder / "home"))
        for night in range(NIGHTS):
            write_jsonl(project.folder / "train.jsonl", rows([*range(10, 25), 50 + night]))
            results.append(project.run(store=store))
            document("gc", "--versions", 3, "--yes", "--store", store)
            sizes.append(blob_bytes(open_store(store)))
    return SimpleNamespace(project=project, store=store, results=results, sizes=sizes, home=folder / "home")


@pytest.fixture
def store(made, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNELATHE_STORE", str(shutil.copytree(made.store, tmp_path / "store")))
    return open_store()


def weights_of(store, number):
    folder = read_log(store, "kinds").versions[number].folders["model"]
    return blob_name(store.blobs.listing(folder)["model.safetensors"]["sha256"])


def test_the_store_and_the_home_stop_growing_and_the_history_stays(made, store, tmp_path):
    first, second, *_, fourth, _, last = made.sizes
    assert abs(last - fourth) < 0.02 * (second - first)
    assert len(list((made.home / "engines").iterdir())) == 4
    assert [result["gate"]["version"] for result in made.results] == list(range(1, NIGHTS + 1))
    assert "v1:engine:quality" in steps(made.results[-1])  # the reference was scored

    (model,) = document("models")["models"]
    assert [version["version"] for version in model["versions"] if version["removed"]] == [2, 3]
    assert document("show", "kinds@2")["engines"][0]["quality"] == made.results[1]["engines"][0]["quality"]
    assert document("report", "kinds@2", "-o", tmp_path / "report.html")
    assert "files of kinds@2 were removed" in document("chat", "kinds@2", "-p", "Hi", code=2)["error"]
    assert "were dropped" in document("promote", made.results[1]["run"], code=2)["error"]
    assert document("verify")["damaged"] == []
    usage = {each["what"]: each["bytes"] for each in document("gc")["usage"] if each["place"] == "store"}
    assert [what for what in usage if "@" in what] == ["kinds@1", "kinds@4", "kinds@5", "kinds@6"]
    assert usage["kinds@6"] - usage["kinds@5"] == pytest.approx(len(store.storage.read(weights_of(store, 6))), 0.1)
    assert sum(usage.values()) - usage["records, reports and logs"] == blob_bytes(store)


def test_rollback_passes_over_removed_versions(store):
    assert [document("rollback", "kinds")["version"] for _ in range(3)] == [5, 4, 1]
    assert document("chat", "kinds@production", "-p", "31 Is the pear")["messages"][-1]["content"] == "fruit"


def test_merged_weights_are_made_again_when_they_are_asked_for(made, store, local_runner, tmp_path):
    assert not any(store.storage.exists(weights_of(store, number)) for number in (4, 5))

    tunelathe.export("kinds@5", "model", tmp_path / "out")
    made.project.run({"model": "kinds@4", "name": "child"}, until="fetch")

    assert (tmp_path / "out" / "model.safetensors").read_bytes() == store.storage.read(weights_of(store, 5))
    assert store.storage.exists(weights_of(store, 4))
    assert document("verify")["damaged"] == []


def test_remove_takes_one_version_and_nothing_is_removed_unasked(store):
    before = store.storage.walk("")
    assert "kinds@4, kinds@5" in command("gc", "--versions", 1).stdout
    for needed, why in (("kinds@6", "kinds@production"), ("kinds@1", "the gate's reference"), ("kinds", "NAME@NUMBER")):
        assert why in document("remove", needed, code=2)["error"]
    assert store.storage.walk("") == before
    assert document("gc", "--keep", 0, "--yes")["versions"] == []
    store.storage.write("checkpoints/dead/000000000001-aa", b"other garbage")
    size = blob_bytes(store)

    removed = document("remove", "kinds@5")

    assert (removed["versions"], blob_bytes(store) < size - 400_000) == (["kinds@5"], True)
    assert store.storage.exists("checkpoints/dead/000000000001-aa")
    assert document("verify")["damaged"] == []
    assert document("rollback", "kinds")["version"] == 4


def test_an_old_version_keeps_only_the_engine_that_it_ships(project, local_runner):
    engines = [*SETTINGS["engines"], {"backend": "onnx", "quantization": "int8"}]
    settings = {"engines": engines, "train.epochs": 1, "data.eval": None, "data.holdout": 0}
    settings |= {"benchmark": SETTINGS["benchmark"]}
    command("promote", project.run(settings)["run"])

    assert document("gc")["items"] == []
    document("gc", "--keep", 0, "--yes")

    assert document("verify")["damaged"] == []
    assert ran(project.run(settings)) == {"onnx-int8"}
