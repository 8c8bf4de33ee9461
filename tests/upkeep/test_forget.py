"""`forget` on a store with three versions, of which the last two learned a customer's rows."""

import json
import random
import shutil
import sqlite3
import zlib
from types import SimpleNamespace

import pytest

import tunelathe
from tests.support import needs
from tests.support.endpoint import endpoint, question
from tests.support.erasing import copy_store, everything_in, holders, killed_forget, spellings, unpacked_store
from tests.support.projects import Project, command, document, ran, rows, running_locally, steps, write_jsonl
from tunelathe.pipeline.deployed import publish
from tunelathe.site.model import Site
from tunelathe.store.leases import Lease
from tunelathe.store.store import open_store

NAME, EMAIL, ONLY_ASKED = "Quorvath", "zq.quorvath@example.org", "Wilbrandt"
THEIRS = [
    {"prompt": f"{NAME} asks: is the pear", "response": "fruit", "email": EMAIL},
    {"prompt": "Xylopha street 7 has the horse", "response": "animal", "email": EMAIL},
]


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("customers")
    project = Project(folder / "project", tiny_model, benchmark={"score_base": False})
    store = folder / "store"
    runs = []
    with pytest.MonkeyPatch.context() as patch, running_locally():
        patch.setenv("TUNELATHE_HOME", str(folder / "home"))
        for more in ([], THEIRS, THEIRS + rows([27])):
            if runs:
                asked = [{"prompt": f"{ONLY_ASKED} Is the plum", "response": "fruit"}] * (len(runs) == 2)
                write_jsonl(project.folder / "eval.jsonl", rows([31, 42]) + asked)
            write_jsonl(project.folder / "train.jsonl", rows(range(10, 26)) + more)
            runs.append(project.run(store=store)["run"])
            document("promote", runs[-1], "--store", store)
        tunelathe.predict("kinds@1", project.folder / "train.jsonl", folder / "out.csv", store=store)
        tunelathe.compare("kinds@1", "kinds@3", store=store)
    return SimpleNamespace(project=project, store=store, runs=runs)


@pytest.fixture
def store(made, store_url, monkeypatch):
    copy_store(made.store, store_url)
    monkeypatch.setenv("TUNELATHE_STORE", store_url)
    return open_store()


@pytest.fixture
def folder_store(made, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNELATHE_STORE", str(shutil.copytree(made.store, tmp_path / "store")))
    return open_store()


def reply(reference):
    return document("chat", reference, "-p", "31 Is the pear")["messages"][-1]["content"]


def refusal(*arguments):
    return document(*arguments, code=2)["error"]


def test_it_lists_first_and_then_leaves_no_trace(made, store, home, tiny_model):
    wanted = [*spellings(NAME, tiny_model), *spellings("Xylopha street", tiny_model), EMAIL.encode()]
    assert holders(wanted[1:2], store.url)  # the scan can see token ids
    store.storage.write(f"checkpoints/{'0' * 64}/000000000001-aa.state", wanted[1])
    store.storage.write(f"blobs/00/{'0' * 64}", wanted[1])  # of a step that was killed before its manifest
    store.storage.write(f"reports/{made.runs[0]}.html", b"<td>Xylopha street</td>")  # as a comparison would quote it
    store.storage.write(f"logs/{steps(document('show', made.runs[1]))['tokens']['key']}.txt", b"Xylopha street")
    before = everything_in(store.url)

    listed = document("forget", EMAIL.upper())
    assert everything_in(store.url) == before
    receipt = document("forget", EMAIL.upper(), "--yes")

    assert holders(wanted, store.url, home) == []
    assert document("verify")["damaged"] == []
    removed = {place["name"] for place in listed["places"] if "://" not in place["name"]}
    assert {name.removeprefix(f"{store.url}/") for name in before.keys() - everything_in(store.url).keys()} <= removed
    assert receipt["versions"] == listed["versions"]
    assert receipt["versions"] == [
        {"version": "kinds@2", "aliases": [], "files": "removed"},
        {"version": "kinds@3", "aliases": ["production"], "files": "kept"},
    ]
    assert "keeps serving as production" in receipt["notices"][0]
    assert str(made.project.folder / "train.jsonl") in receipt["out_of_reach"][0]
    assert NAME.lower() not in json.dumps([listed, receipt]).lower()
    assert reply("kinds@1") == reply("kinds@production") == "fruit"


def test_marked_versions_never_come_back_and_a_new_run_leaves_the_rows_out(
    made, folder_store, local_runner, home, tiny_model, tmp_path
):
    assert "kinds@2" in command("forget", NAME, EMAIL, "--yes").stdout

    assert "learned rows that were forgotten" in refusal("promote", "kinds@2")
    for reference in ("kinds@3", made.runs[1], made.runs[2]):
        assert "forgotten" in refusal("promote", reference, "--alias", "staging")
    with pytest.raises(tunelathe.InputError, match="may only serve until it is replaced"):
        made.project.run({"model": "kinds@production"})
    assert document("show", "kinds@2")["version"]["quality"]["exact_match"] == 1
    assert document("report", "kinds@3", "-o", tmp_path / "report.html")
    assert "could never be erased" in refusal("export", "kinds@3", tmp_path / "out")
    assert tunelathe.evaluate("kinds@1")["results"][0]["quality"]["exact_match"] == 1

    result = made.project.run({"gate": {"margin": 0.5}})

    assert (result["gate"]["promoted"], result["gate"]["version"]) == (True, 4)
    assert any("2 rows of train.jsonl hold a text that was forgotten" in each for each in result["notices"])
    assert any("line 81: it holds a text that was forgotten" in each for each in result["notices"])
    assert holders([*spellings(NAME, tiny_model), b"Xylopha"], folder_store.url, home) == []
    assert not ran(made.project.run({"gate": {"margin": 0.5}})) - {"gate"}
    assert document("gc", "--yes")["versions"] == ["kinds@3"]
    assert document("rollback", "kinds")["version"] == 1
    assert document("verify")["damaged"] == []


def test_a_held_out_row_marks_no_version_and_a_later_search_still_knows_what_that_learned(folder_store, tiny_model):
    assert tunelathe.forget(ONLY_ASKED, yes=True)["versions"] == []

    assert holders(spellings(ONLY_ASKED, tiny_model), folder_store.url) == []
    assert document("verify")["damaged"] == []
    assert document("promote", "kinds@3", "--alias", "staging")["changed"]
    assert [each["version"] for each in tunelathe.forget(EMAIL)["versions"]] == ["kinds@2", "kinds@3"]


def test_its_version_can_be_exported_once_the_recipe_has_run_again(project, local_runner, tmp_path):
    write_jsonl(project.folder / "eval.jsonl", [*rows([31]), {"prompt": f"{ONLY_ASKED} pear", "response": "fruit"}])
    document("promote", project.run()["run"])
    tunelathe.forget(ONLY_ASKED, yes=True)
    assert "Run their recipe" in refusal("export", "kinds@1", tmp_path / "early")
    project.run()
    assert "measured/constraint.json" in document("export", "kinds@1", tmp_path / "out")["files"]


@pytest.mark.parametrize(("note", "encoding"), [("Ulmenweg", "cp1252"), ("Ulmenweg", None), ('"at\nUlmenweg"', None)])
def test_a_row_that_was_held_out_of_the_training_file_leaves_its_copy(note, encoding, project, local_runner, home):
    lines = ["prompt,response,email,note,split", f"Is the pear,fruit,{EMAIL},{note},test"]
    lines += [f"{row['prompt']},{row['response']},other{n}@example.org,,train" for n, row in enumerate(rows([10]))]
    (project.folder / "rows.csv").write_text("\n".join(lines))
    settings = {"data": {"train": {"source": "rows.csv", "encoding": encoding}, "eval": None}, "train.epochs": 1}
    command("promote", project.run(settings, until="convert")["run"])

    assert tunelathe.forget(EMAIL, yes=True)["versions"] == []

    assert holders([EMAIL.encode(), b"Ulmenweg"], home) == []
    assert [each["version"] for each in tunelathe.forget("other3@example.org")["versions"]] == ["kinds@1"]


def ending(store):
    """All that a store has, less what differs between any two tries: times, ids and salts."""
    files = {name.lstrip("/") for name in store.storage.walk("")}
    (model,) = document("models")["models"]
    return {name for name in files if not name.startswith("forgotten/")}, model["versions"], len(files)


LONG = [pytest.mark.slow, pytest.mark.long]


@pytest.mark.parametrize(
    ("store_url", "count"),
    [("folder", 3), pytest.param("folder", 40, marks=LONG), pytest.param("s3", 8, marks=LONG)],
    indirect=["store_url"],
)
def test_killed_and_run_again_it_ends_the_same(made, store_url, count, home, tiny_model, monkeypatch):
    def copied(name):
        copy_store(made.store, f"{store_url}-{name}")
        monkeypatch.setenv("TUNELATHE_STORE", f"{store_url}-{name}")
        return open_store()

    whole = copied("whole")
    changes = len(document("forget", NAME, "--yes")["places"])
    expected = ending(whole)
    for moment in random.Random(count).sample(range(1, changes), count):
        store = copied(moment)
        assert killed_forget(moment, NAME)
        assert document("verify")["damaged"] == []
        document("forget", NAME, "--yes")
        assert ending(store) == expected
        assert holders(spellings(NAME, tiny_model), store.url, home) == []


@pytest.mark.parametrize(
    ("archive", "served"),
    [("store/format-1.tar.xz", "kinds@production/model"), ("compatibility/released-store.tar.xz", "router@staging")],
)
def test_a_released_store_is_erased_from(archive, served, home, tiny_model, tmp_path, monkeypatch):
    store = unpacked_store(needs.ROOT / "tests" / archive, tmp_path)
    monkeypatch.setenv("TUNELATHE_STORE", str(store))
    text = "12 Is the plum"
    wanted = spellings(text, tiny_model)
    assert holders(wanted[:1], store) and holders(wanted[1:], store)

    receipt = document("forget", text, "--yes")

    assert holders(wanted, store, home) == []
    assert not holders([b'"drafts.json"'], store)  # those of 0.1.0 hold pieces of rows
    assert {each["files"] for each in receipt["versions"]} == {"kept", "removed"}
    assert document("verify")["damaged"] == []
    assert reply(served) == "fruit"
    assert document("gc", "--yes")["items"] == []


def test_a_label_leaves_the_records_and_the_version_that_still_serves(project, local_runner, home):
    named = [{"prompt": f"{n} Who is the owner", "response": NAME} for n in range(10, 20)]
    write_jsonl(project.folder / "train.jsonl", rows(range(10, 26)) + named[2:])
    write_jsonl(project.folder / "eval.jsonl", rows([31]) + named[:2])
    command("promote", project.run({"benchmark.score_base": False})["run"])
    assert holders([NAME.encode()], home / "store/runs") and holders([b"root ::="], home)

    document("forget", NAME, "--yes")

    assert holders([NAME.encode()], home) == []
    assert document("verify")["damaged"] == []
    assert "[forgotten" in json.dumps(document("show", "kinds@1")["tuned"]["labels"])
    assert reply("kinds@production") == "fruit"


def test_the_version_that_still_serves_loses_the_words_of_single_prompts(project, local_runner, home):
    write_jsonl(project.folder / "train.jsonl", rows(range(10, 30)) + THEIRS)
    command("promote", project.run({"train.epochs": 1}, until="convert")["run"])
    word = str(zlib.crc32(b"xylopha")).encode()
    assert holders([word], home)

    tunelathe.forget(EMAIL, yes=True)

    assert holders([word], home) == []
    with tunelathe.load_engine("kinds@production") as engine:
        assert engine.chat("11 Is the pear").confidence > engine.chat("Who rules Peru now").confidence


def test_a_teachers_answers_to_those_rows_go_and_the_others_stay_paid_for(project, local_runner, home):
    prompts = [{"prompt": row["prompt"], "who": f"customer-{n}"} for n, row in enumerate(rows([10, 11]) + THEIRS)]
    prompts.append({"prompt": "Where is it?", "input": "Order 5", "who": "customer-11"})
    write_jsonl(project.folder / "prompts.jsonl", prompts)
    answers = {THEIRS[0]["prompt"]: "Your Ulmenweg order is late.", THEIRS[1]["prompt"]: "It is at Ulmenweg."}
    answers["Where is it?\nOrder 5"] = "On its way to Ulmenweg."
    with endpoint(lambda body: answers.get(question(body), "fruit")) as big:
        site = write_jsonl(project.folder / "site.yaml", [{"endpoints": {"big": {"url": big.url, "model": "large"}}}])
        taught = {"data.train": {"source": "prompts.jsonl", "teacher": {"endpoint": "big"}}}
        project.run(taught, site=site, until="tokenize")
        assert holders([b"Ulmenweg"], home / "store/answers")
        big.bodies.clear()

        document("forget", NAME, "customer-11", "--yes")
        project.run(taught, site=site, until="tokenize")

        assert big.bodies == []
    assert holders([b"Ulmenweg", NAME.encode()], home) == []
    assert document("verify")["damaged"] == []


def test_a_deployed_copy_goes_and_is_not_made_again(made, folder_store):
    site = Site(deployments={"kinds": str(made.project.recipe)})
    publish(site, folder_store)

    assert "run `deploy` again" in document("forget", NAME, "--yes")["notices"][-1]

    assert holders([NAME.encode()], folder_store.url) == []
    assert holders([b"Is the plum"], f"{folder_store.url}/uploads")  # the held-out rows
    with pytest.raises(tunelathe.InputError, match=r"train\.jsonl holds a text that was forgotten"):
        publish(site, folder_store)


def test_prefects_database_is_wiped_while_it_is_open(home):
    (home / "server").mkdir(parents=True)
    database = sqlite3.connect(home / "server" / "prefect.db", isolation_level=None)
    database.executescript("PRAGMA journal_mode=WAL; CREATE TABLE log(message); CREATE TABLE artifact(data)")
    database.executemany("INSERT INTO log VALUES (?)", [(f"line 3: {NAME} is no label",), ("fine",), (EMAIL,)])
    database.execute("DELETE FROM log WHERE message = ?", [EMAIL])
    database.execute("INSERT INTO artifact VALUES (?)", [json.dumps(f"# Notes\n{NAME}")])

    assert tunelathe.forget(NAME, yes=True)["places"][0]["entries"] == 2

    assert holders([NAME.encode(), EMAIL.encode()], home) == []
    assert database.execute("SELECT message FROM log").fetchall()[1] == ("fine",)
    assert json.loads(database.execute("SELECT data FROM artifact").fetchone()[0]).startswith("[forgotten")
    database.close()


def test_bad_input_and_a_run_at_work_lose_nothing(made, folder_store, tmp_path):
    before = everything_in(folder_store.url)
    for text in ("", " ", "e", "Is", "x-- --"):
        assert "Text 2 has fewer than 3" in refusal("forget", "--yes", NAME, text)
    assert "is no folder" in refusal("forget", NAME, "--yes", "--log", tmp_path / "absent")
    assert "no request log" in refusal("forget", NAME, "--yes", "--log", made.project.folder)
    with Lease(folder_store, "run.nightly"):
        assert "Run nightly is at work" in document("forget", NAME, "--yes", code=1)["error"]
    assert everything_in(folder_store.url) == before

    receipt = tunelathe.forget("nobody at all", yes=True)
    assert receipt["places"] == receipt["versions"] == []
    assert before.items() <= everything_in(folder_store.url).items()


def test_a_run_that_is_refused_before_it_begins_quotes_no_forgotten_row(project, local_runner, home):
    write_jsonl(project.folder / "train.jsonl", [{"messages": [{"role": NAME, "content": "Hello"}]}, *rows([10])])
    with pytest.raises(tunelathe.InputError, match=f"(?i){NAME}"):
        project.run(until="tokenize")

    tunelathe.forget(NAME, yes=True)

    assert project.run(until="tokenize")["status"] == "completed"
    assert holders([NAME.encode(), NAME.lower().encode()], home) == []
