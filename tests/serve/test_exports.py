"""An export stands alone: wherever it is put, with no store, and with only its own requirements."""

import csv
import json
import os
import shutil
import subprocess
import sys
import tarfile

import pytest

import tunelathe
from tests.support.endpoint import endpoint
from tests.support.projects import command, document
from tests.support.requirements import only_those_of
from tests.support.serving import eventually, logged, serving, stored_replies
from tunelathe.backends.protocol import backend_named
from tunelathe.data.constraint import Constraint, read_constraint
from tunelathe.files import files_under, write_json
from tunelathe.pipeline.records import find_run
from tunelathe.pipeline.run import Observer
from tunelathe.registry.export_format import MANIFEST, read_manifest, seal
from tunelathe.registry.reference import resolve
from tunelathe.runs.export_card import model_card
from tunelathe.store.store import open_store
from tunelathe.upkeep.gc import collect
from tunelathe.upkeep.roots import Policy


@pytest.fixture(scope="module")
def handed(trained, tmp_path_factory):
    """The export of kinds@production, and the replies that its gate scored."""
    folder = tmp_path_factory.mktemp("handed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNELATHE_HOME", str(folder / "home"))
        export = tunelathe.export("kinds@production", "engine", folder / "kinds", store=trained.store)
        return export, stored_replies(trained.id, "onnx-none", folder, store=trained.store)


@pytest.fixture
def copy(handed, tmp_path):
    return shutil.copytree(handed[0], tmp_path / "copy")


def replies_of(place, questions):
    with tunelathe.load_engine(place) as engine:
        return {question: engine.chat(question) for question in questions}


def test_it_is_served_and_audited_with_only_its_own_requirements(trained, handed, tmp_path, home):
    export, scored = handed
    light = only_those_of(export / "requirements.txt", tmp_path / "light")
    question = next(iter(scored))
    with tunelathe.load_engine("kinds@production", store=trained.store) as engine:
        confidence = engine.chat(question).confidence

    with endpoint(lambda body: "stone") as big:
        (tmp_path / "site.yaml").write_text(f"endpoints: {{big: {{url: '{big.url}', model: large}}}}")
        options = ["--log", tmp_path / "log", "--site", tmp_path / "site.yaml", "--fallback=endpoint:big", "--audit=1"]
        with serving(export, *options, TUNELATHE_STORE="nowhere://", **light) as api:
            assert {question: api.reply(question) for question in scored} == scored
            eventually(lambda: api.health()["traffic"]["disagreed"] == len(scored))
            answer = api.post(question, model="kinds@production").json()
            assert (answer["model"], answer["confidence"]) == ("kinds@1", pytest.approx(confidence))
            assert api.post(question, model="kinds@7").status_code == 404
            assert api.feedback(answer["id"], correction="stone").status_code == 400
            assert api.health()["status"] == "ok"
    assert logged(tmp_path / "log") and not (home / "store").exists()

    done = subprocess.run([sys.executable, export / "run.py", question], env=os.environ | light, capture_output=True)
    assert json.loads(done.stdout)["reply"] == scored[question], done.stderr


def test_a_gguf_archive_and_version_need_only_those_too(trained, store, tmp_path):
    scored = stored_replies(trained.id, "gguf-f16", tmp_path)
    document("export", f"{trained.id}/gguf-f16", archive := tmp_path / "kinds.tar.gz")
    with tarfile.open(archive) as tar:
        (tmp_path / "requirements.txt").write_bytes(tar.extractfile("kinds/requirements.txt").read())
    light = only_those_of(tmp_path / "requirements.txt", tmp_path / "light")

    assert document("check", archive)["difference"] < 1e-3
    for reference in (archive, f"{trained.id}/gguf-f16"):
        with serving(reference, **light) as api:
            assert {question: api.reply(question) for question in scored} == scored


def test_it_keeps_to_its_constraint(copy):
    assert "animal" in read_constraint(copy / "measured").grammar
    manifest = read_manifest(copy, "copy")
    write_json(copy / "measured/constraint.json", Constraint.one_of(["stone"]).model_dump())
    seal(copy, manifest)
    assert replies_of(copy, ["31 Is the pear"])["31 Is the pear"].strip() == "stone"


@pytest.mark.parametrize("name", ["exports/kinds", "kinds.tar.gz"])
def test_it_goes_to_s3_and_overwrites_nothing(name, trained, handed, bucket):
    arguments = ("export", "kinds@production", f"{bucket}/{name}", "--store", trained.store)
    assert document(*arguments)["path"] == f"{bucket}/{name}"
    assert replies_of(f"{bucket}/{name}", handed[1]) == handed[1]
    assert "is in the way" in command(*arguments).stderr


@pytest.mark.parametrize(("kind", "has_top"), [("gztar", True), ("gztar", False), ("zip", True)])
def test_it_opens_as_a_mac_packs_it_again(kind, has_top, handed, tmp_path):
    top = shutil.copytree(handed[0], tmp_path / "packed/kinds")
    for path in [top, *top.iterdir()]:
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    (top.parent / "__MACOSX").mkdir()
    (top.parent / "__MACOSX/._kinds").touch()
    (top / "README.md").write_text("My notes.")
    archive = shutil.make_archive(tmp_path / "again", kind, top.parent if has_top else top)
    assert replies_of(archive, handed[1]) == handed[1]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.onnx", None, "model.onnx is missing"),
        ("measured/constraint.json", lambda text: "{}", "measured/constraint.json has been changed"),
        (MANIFEST, lambda text: text.replace("Say", "Tell"), f"{MANIFEST} of copy has been changed"),
        (MANIFEST, lambda text: text.replace('"format": 1', '"format": 2'), "Upgrade tunelathe"),
        (MANIFEST, None, "release 0.1.0 wrote this export"),
    ],
)
def test_a_damaged_or_old_one_is_refused(name, change, message, copy, monkeypatch):
    monkeypatch.chdir(copy.parent)
    if change:
        (copy / name).write_text(change((copy / name).read_text()))
    else:
        (copy / name).unlink()
    for arguments in (["chat", "copy", "-p", "Hi"], ["import", "copy", "mine"], ["evaluate", "copy"]):
        done = command(*arguments)
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_a_truncated_archive_is_refused_and_an_archive_is_never_replaced(trained, tmp_path):
    arguments = ("export", "kinds@production", archive := tmp_path / "kinds.tgz", "--store", trained.store)
    document(*arguments)
    archive.write_bytes(half := archive.read_bytes()[: archive.stat().st_size // 2])
    assert "cannot be unpacked" in command("check", archive).stderr
    assert (command(*arguments).returncode, archive.read_bytes()) == (2, half)


def test_an_archive_of_rows_is_its_owners_alone(trained, tmp_path):
    archive = tunelathe.export(trained.id, "tuned:quality", tmp_path / "rows.tar.gz", store=trained.store)
    assert not archive.stat().st_mode & 0o077


def test_the_check_fails_where_the_engine_computes_something_else(copy):
    assert document("check", copy)["difference"] < 1e-3
    manifest = read_manifest(copy, "copy")
    for probe in manifest.probes:
        probe.logprobs = [each - 1 for each in probe.logprobs]
    seal(copy, manifest)
    done = command("check", copy)
    assert (done.returncode, "differ by 1.00 nats" in done.stderr) == (1, True)

    manifest.version.defaults.system = "Another."
    seal(copy, manifest)
    assert "other tokens than were scored" in command("check", copy).stderr


def test_predict_and_evaluate_take_it_and_leave_its_files_alone(trained, handed, copy, tmp_path):
    before = {name: path.stat() for name, path in files_under(copy).items()}
    rows = trained.folder / "eval.jsonl"
    tunelathe.predict(str(copy), rows, tmp_path / "out.csv")
    (result,) = tunelathe.evaluate(str(copy), rows)["results"]

    predicted = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert {row["prompt"]: row["reply"] for row in predicted} == handed[1]
    assert all(0 < float(row["confidence"]) <= 1 for row in predicted)
    assert result["quality"] == resolve(open_store(trained.store), "kinds@production").version.quality
    after = {name: path.stat() for name, path in files_under(copy).items()}
    assert all((after[name].st_mode, after[name].st_nlink) == (stat.st_mode, 1) for name, stat in before.items())


def test_gc_leaves_its_stored_copy_until_the_evaluation_has_ended(trained, handed):
    class Collector(Observer):
        def step_started(self, stage, name):
            if name == "data":
                collect(open_store(), Policy(), whole_cache=False, remove=True)

    assert tunelathe.evaluate(str(handed[0]), trained.folder / "eval.jsonl", observer=Collector())["results"]
    assert document("gc")["bytes"] >= (handed[0] / "model.onnx").stat().st_size


def test_doctor_names_the_package_that_a_backend_lacks(monkeypatch):
    backend_named("gguf")  # so that all its modules are put back afterwards
    for module in [name for name in sys.modules if name.startswith("tunelathe.backends.gguf")]:
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, "gguf", None)

    backends = {each["name"]: each for each in document("doctor")["backends"]}

    assert (backends["onnx"]["available"], backends["gguf"]["available"]) == (True, False)
    assert "package gguf is missing" in backends["gguf"]["capabilities"][0]["detail"]


def test_import_keeps_its_engine_defaults_and_scores(trained, handed, tmp_path):
    export, scored = handed
    document("import", export, "theirs@production")
    ours = resolve(open_store(trained.store), "kinds@production").version
    theirs = resolve(open_store(), "theirs@production").version

    kept = {"title", "engine", "quality", "defaults", "kind"}
    assert json.loads(theirs.model_dump_json(include=kept)) == json.loads(ours.model_dump_json(include=kept))
    assert replies_of("theirs@production", scored) == scored
    assert not document("import", export, "theirs@production")["changed"]
    again = tunelathe.export("theirs@1", "engine", tmp_path / "again")
    assert read_manifest(again, "again") == read_manifest(export, "first")


def test_the_card_says_where_a_plain_runtime_differs(handed):
    card = (handed[0] / "README.md").read_text()
    assert "tunelathe check ." in card
    assert "onnxruntime-genai reads neither" in card.partition("## In another runtime")[2]


def test_the_card_names_a_rewards_file_without_its_folder(trained):
    store = open_store(trained.store)
    record = find_run(store, trained.id)
    record.recipe["train"] |= {"objective": "grpo", "rewards": ["/home/ann/checks.py:has_total"]}
    card = model_card(store, resolve(store, trained.id), record, has_defaults=True, stands_alone=True)
    assert ("checks.py:has_total" in card, "/home/ann" in card) == (True, False)


def test_the_gate_and_compare_judge_a_run_against_an_imported_export(trained, store, handed, local_runner):
    document("import", handed[0], "theirs@production")
    verdict = trained.run({"name": "theirs"})["gate"]
    compared = next(rule for rule in verdict["rules"] if rule["rule"] == "no_regression")
    assert "against 100.0% for production" in compared["text"]
    assert command("compare", handed[0], "kinds@1").returncode == 0
