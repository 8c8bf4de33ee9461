"""A marker that is planted in the rows is in no export, message or MLflow run, and no other user can read it."""

import json
import re
import stat

import httpx
import pytest
import yaml

import tunelathe
from tests.support import listeners, needs
from tests.support.projects import Project, command, document, rows, write_jsonl
from tunelathe.errors import InputError, TransientError
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.privacy import handling_rows, outline

MARKER = "ZQ7XWV"
WEIGHTS = (".safetensors", ".onnx", ".data")
ENGINES = [{"backend": "onnx"}, {"backend": "onnx", "quantization": "w8a8"}, {"backend": "gguf"}]


def planted(numbers):
    """The marker begins most prompts, is some rows' answer, is repeated in another's, and fills an unused column."""
    marked = [row | {"prompt": f"{MARKER} {row['prompt']}"} for row in rows(numbers)]
    marked += [{"prompt": f"Code {number}?", "response": MARKER} for number in numbers[:3]]
    marked += [{"prompt": f"Codes {numbers[0]}?", "response": f"{MARKER} " * 6}]
    return [row | {"note": MARKER} for row in marked]


def spellings(model):
    """Patterns for the marker's text, and for any three of its token ids in a row."""
    (ids,) = ChatTokenizer(model).encode([MARKER])
    runs = [r"\D{1,20}".join(map(str, ids[start : start + 3])) for start in range(len(ids) - 2)]
    return re.compile("|".join([MARKER, *(rf"(?<!\d){run}(?!\d)" for run in runs)]).encode(), re.I)


def others_can_read(path, top):
    """Whether the group or anyone else can open a file, given that they can reach `top`."""
    folders = [each.stat().st_mode for each in path.parents if each.is_relative_to(top) and each != top]
    ways = ((stat.S_IRGRP, stat.S_IXGRP), (stat.S_IROTH, stat.S_IXOTH))
    return any(path.stat().st_mode & read and all(mode & enter for mode in folders) for read, enter in ways)


@pytest.mark.slow
@pytest.mark.usefixtures("builder_in_this_process")
def test_a_marker_stays_in_the_store(tmp_path, tiny_model, prefect, home, monkeypatch):
    needs.program("llama-server")
    settings = {"engines": ENGINES, "gate": {"margin": 1, "max_label_drop": 0.2, "max_quantization_loss": 1}}
    project = Project(tmp_path / "project", tiny_model, benchmark={"concurrency": [1]}, **settings)
    write_jsonl(project.folder / "train.jsonl", planted(range(10, 26)))
    write_jsonl(project.folder / "eval.jsonl", planted(range(30, 34)))
    (project.folder / "checks.py").write_text("def fails(reply, answer, row):\n    raise ValueError(row)\n")
    marker, out, tracked = spellings(tiny_model), tmp_path / "out", tmp_path / "mlflow"
    tracked.mkdir()

    with listeners.webhook() as hook, listeners.mlflow_server(tracked) as mlflow:
        monkeypatch.setenv("HOOK", hook.url)
        site = {"notify": [{"url_env": "HOOK"}], "mlflow": {"uri": mlflow.url}, "allow": {"code": True}}
        (tmp_path / "site.yaml").write_text(yaml.safe_dump(site))
        run = ("run", project.recipe, "--site", tmp_path / "site.yaml")
        promoted = document(*run)
        plain = ("--set", "engines=[]", "--set", "gate.max_quantization_loss=null", "--set")
        ends = [
            command(*run, *plain, "train={epochs: 1, learning_rate: 1e-6}"),
            command(*run, *plain, "benchmark.metrics=valid_json"),
            command(*run, *plain, "benchmark.metrics=checks.py:fails"),
        ]
        assert len(mlflow.runs("kinds")) == 3
    for name in ("adapter", "model", *(engine["name"] for engine in promoted["engines"])):
        tunelathe.export(promoted["run"], name, out / name)

    assert [(end.returncode, MARKER in end.stdout + end.stderr) for end in ends] == [(3, True), (2, True), (2, True)]
    assert (len(promoted["engines"]), len(hook.posts), "eval.jsonl, line 1" in hook.posts[2]["text"]) == (3, 4, True)
    states = [httpx.get(f"{prefect.api_url}/flow_runs/{each['flow_run']}").json()["state"] for each in sent_runs()]
    assert not marker.search(json.dumps([hook.posts, states]).encode())
    left = [path for folder in (out, tracked) for path in folder.rglob("*") if path.is_file()]
    assert [path for path in left if path.suffix not in WEIGHTS and marker.search(path.read_bytes())] == []
    (ids,) = ChatTokenizer(tiny_model).encode([MARKER])
    for path in out.glob("*/drafts.json"):
        table = json.loads(path.read_bytes())["table"]
        assert table and not {token for context, guess, _ in table for token in (*context, guess)} & set(ids)

    tunelathe.export(promoted["run"], "tuned:quality", out / "asked for")
    assert command("report", promoted["run"], "--output", out / "report.html").returncode == 0
    kept = [path for folder in (home, out) for path in folder.rglob("*") if path.is_file()]
    holders = [path for path in kept if MARKER.encode() in path.read_bytes()]
    assert len(holders) > 5 and not [path for path in holders if others_can_read(path, tmp_path)]
    assert not [path for path in (home / "store").rglob("*") if path.stat().st_mode & 0o077]


def sent_runs():
    return [result for each in document("runs")["runs"] if (result := document("show", each["run"]))["flow_run"]]


def test_an_error_leaves_whole_only_if_it_cannot_quote_a_row():
    with pytest.raises(InputError) as raised, handling_rows():
        raise InputError(f"'{MARKER}, line 9' is wrong, at rows/march.csv, line 4.")

    assert outline(raised.value).startswith("An error at rows/march.csv, line 4. Its text may quote a row")
    assert outline(KeyError(MARKER)).startswith("KeyError. Its text may quote a row")
    assert outline(TransientError("S3 is away.")) == "S3 is away."
