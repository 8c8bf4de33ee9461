"""`verify`, `gc`, and runs that meet damage."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import tunelathe
from tests.support.projects import Project, command, document, flip_a_byte, ran, steps
from tunelathe.pipeline.deployed import publish, read_deployed
from tunelathe.site.model import Site
from tunelathe.store.blobs import blob_name
from tunelathe.store.leases import Lease, apart_from_writers, live_holders, step_lock
from tunelathe.store.scratch import scratch_folder
from tunelathe.store.store import open_store

QUICK = {"train.epochs": 1, "data.eval": None, "data.holdout": 0}


@pytest.fixture
def store(store_url, monkeypatch):
    monkeypatch.setenv("TUNELATHE_STORE", store_url)
    return open_store()


def blob_of(store, result, step, output, file):
    return blob_name(store.blobs.listing(steps(result)[step]["outputs"][output])[file]["sha256"])


def test_damage_is_named_set_aside_and_made_again(project, local_runner, store, home):
    first = project.run(QUICK)
    assert document("verify")["ok"]
    blob = blob_of(store, first, "model", "model", "model.safetensors")
    manifest = f"steps/{steps(first)['tokens']['key']}.json"
    flip_a_byte(store, blob)
    flip_a_byte(store, manifest)
    shutil.rmtree(home / "cache", ignore_errors=True)

    named = {damage["name"]: damage["fault"] for damage in document("verify", code=1)["damaged"]}

    assert named.keys() == {blob, manifest, f"steps/{steps(first)['model']['key']}.json"}
    assert "has lost model/model.safetensors" in str(named)
    assert document("verify", "--repair")["ok"]
    again = project.run(QUICK)
    assert ran(again) == {"tokens", "model"}
    assert steps(again)["model"]["outputs"] == steps(first)["model"]["outputs"]
    assert document("verify")["damaged"] == []


def test_a_run_that_meets_a_flipped_byte_mends_it_by_itself(project, local_runner, store, home, tmp_path):
    expected = steps(project.run(QUICK, store=tmp_path / "other"))["model"]["outputs"]
    first = project.run(QUICK, until="finetune")
    flip_a_byte(store, blob_of(store, first, "adapter", "adapter", "adapter_model.safetensors"))
    flip_a_byte(store, blob_of(store, first, "base", "weights", "model.safetensors"))
    shutil.rmtree(home / "cache", ignore_errors=True)

    result = project.run(QUICK)

    assert (ran(result), steps(result)["model"]["outputs"]) == ({"base", "adapter", "model", "data:review"}, expected)
    assert "were damaged" in result["notices"][0]
    assert document("verify")["damaged"] == []


def test_the_cache_and_the_bucket_mend_each_other(project, local_runner, bucket, home, tmp_path):
    store, first = open_store(bucket), project.run(QUICK, store=bucket, until="finetune")
    expected = steps(project.run(QUICK, store=tmp_path / "other"))["model"]["outputs"]
    flip_a_byte(open_store(home / "cache"), blob_of(store, first, "adapter", "adapter", "adapter_model.safetensors"))
    assert str(home / "cache") in command("verify", "--store", bucket).stdout
    assert steps(project.run(QUICK, store=bucket))["model"]["outputs"] == expected

    flip_a_byte(store, blob_of(store, first, "base", "weights", "model.safetensors"))
    (damage,) = document("verify", "--repair", "--store", bucket)["damaged"]
    assert damage["outcome"] == "Restored from the cache."
    assert document("verify", "--store", bucket)["damaged"] == []


def test_the_registry_is_mended_and_a_lost_version_is_never_called_whole(tiny_model):
    tunelathe.import_model(tiny_model, "base")
    store = open_store()
    flip_a_byte(store, "registry/base/000001.json")
    assert document("verify", "--repair")["damaged"][0]["outcome"] == "Written again."
    largest = max((blobs := store.storage.walk("blobs")), key=lambda name: blobs[name].size)
    flip_a_byte(store, largest)

    assert "base@1 has lost model/model.safetensors. Importing" in command("verify", "--repair").stdout
    assert not document("verify", code=1)["ok"]
    tunelathe.import_model(tiny_model, "base")
    assert document("verify")["ok"]


def test_gc_shows_first_and_keeps_what_is_needed(project, local_runner, store, home, tmp_path):
    promoted, dropped, newest = (project.run(QUICK | {"train.seed": seed}) for seed in range(3))
    command("promote", promoted["run"])
    lost = blob_of(store, dropped, "model", "model", "model.safetensors")
    before = store.storage.walk("blobs")

    shown = document("gc", "--keep", 1)
    assert (shown["removed"], store.storage.walk("blobs").keys()) == (False, before.keys())
    assert document("gc")["items"] == document("gc", "--keep", 0, "--days", 1)["items"] == []
    assert document("gc", "--keep", 1, "--yes")["items"] == shown["items"]

    assert [run["run"] for run in document("runs")["runs"]] == [newest["run"], promoted["run"]]
    assert not (store.storage.exists(lost) or (home / "cache" / lost).exists())
    assert document("verify")["ok"]
    assert not ran(project.run(QUICK | {"train.seed": 2}))
    document("gc", "--keep", 0, "--cache", "--yes")
    assert not list((home / "cache").glob("blobs/*/*"))
    assert "model.safetensors" in document("export", "kinds@production", tmp_path / "out")["files"]
    assert ran(project.run(QUICK | {"train.seed": 1})) == {"adapter", "model"}


def test_gc_frees_what_was_abandoned_and_not_what_is_in_use(store, s3_server, home):
    for key in ("dead", "live"):
        store.storage.write(f"checkpoints/{key}/000000000001-aa", b"state")
    if store.url.startswith("s3://"):
        s3_server.client().create_multipart_upload(Bucket=store.url.split("/")[2], Key="store/blobs/ab/abandoned")
    else:
        store.storage.write("blobs/ab/.abandoned.partial", b"half")
    (home / "scratch" / "left").mkdir(parents=True)

    with step_lock(store, "live", [], lambda: None), scratch_folder() as in_use:
        kinds = sorted(item["kind"] for item in document("gc", "--yes")["items"])
        assert list((home / "scratch").iterdir()) == [in_use]

    assert kinds == ["abandoned uploads", "abandoned working folders", "checkpoints"]
    assert list(store.storage.walk("checkpoints")) == ["checkpoints/live/000000000001-aa"]
    assert store.storage.unfinished() == []


def test_gc_keeps_deployed_files_and_live_runs_and_stops_at_damage(project, local_runner, tiny_model, tmp_path):
    store, digests = open_store(), []
    for number in range(3):
        recipe = Project(tmp_path / "deployed", tiny_model).recipe
        (recipe.parent / "train.jsonl").write_text(f'{{"prompt": "{number}", "response": "a"}}')
        digests.append(publish(Site(deployments={"kinds": str(recipe)}), store))
    sources = [read_deployed(store, digest).recipes["kinds"]["data"]["train"][0]["source"] for digest in digests]
    run = project.run(until="fetch")["run"]

    with Lease(store, f"run.{run}"):
        document("gc", "--keep", 0, "--yes")

    assert [store.storage.exists(source.removeprefix(f"{store.url}/")) for source in sources] == [False, True, True]
    assert not ran(project.run(until="fetch"))
    blobs = store.storage.walk("blobs")
    flip_a_byte(store, f"runs/{run}.json")
    assert "verify --repair" in document("gc", "--keep", 0, "--yes", code=1)["error"]
    assert store.storage.walk("blobs") == blobs


def failing_writes(monkeypatch, folder, number, *, empty_too):
    write = Path.write_bytes

    def failing(path, content):
        if path.is_relative_to(folder) and (content or empty_too):
            raise OSError(number, os.strerror(number), str(path))
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", failing)


def test_gc_frees_a_full_disk_and_still_keeps_writers_out(project, local_runner, home, monkeypatch):
    project.run(QUICK, until="tokenize")
    failing_writes(monkeypatch, home, errno.ENOSPC, empty_too=False)
    with apart_from_writers(store := open_store()):
        assert len(live_holders(store, "gc.")) == 1
    assert document("gc", "--yes", "--keep", "0")["bytes"] > 0
    assert store.storage.walk("blobs") == store.storage.walk("leases") == {}


def test_a_read_only_store_is_read_and_says_when_it_cannot_be_written(
    project, local_runner, home, tmp_path, monkeypatch
):
    project.run(QUICK)
    failing_writes(monkeypatch, home / "store", errno.EROFS, empty_too=True)
    assert b"<html" in Path(document("report", "--output", tmp_path / "r.html")["path"]).read_bytes()
    error = document("promote", "latest", code=1)["error"]
    assert (
        error
        == f"Cannot use {home}/store/leases: Read-only file system. Check its permissions, or choose another place."
    )
