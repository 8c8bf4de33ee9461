"""A model that has learned its rows scores 100%, and is read alike by metrics, `chat` and the API, on every engine."""

import json

import pytest

import tunelathe
from tests.support import needs
from tests.support.models import random_model
from tests.support.projects import Project, command, document, write_jsonl
from tests.support.templates import calling, described_model, template, tool

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("builder_in_this_process")]
TOOLS = [tool("find", pier="string")]
FIND = {"name": "find", "arguments": {"pier": "north"}}
ANSWERS = {
    "Late?": {"role": "assistant", "content": "No."},
    "Why?": {"role": "assistant", "content": "Fog.", "reasoning": "It is grey."},
    "Where?": calling(FIND),
}


def rows(opening):
    made = [{"messages": [{"role": "user", "content": f"{opening} {asked}"}, said]} for asked, said in ANSWERS.items()]
    return [*made[:2], made[2] | {"tools": TOOLS}]


@pytest.mark.parametrize(("name", "backend"), [("qwen3", "onnx"), ("gemma4_v5", "gguf")])
def test_reasoning_and_calls_are_read_back(name, backend, tiny_model, tmp_path, local_runner):
    if backend == "gguf":
        needs.program("llama-server")
    model = described_model(tmp_path / "model", tiny_model, template(name))
    random_model(**json.loads((model / "config.json").read_text())).save_pretrained(model)
    project = Project(
        tmp_path / "project",
        model,
        data={"train": "rows.jsonl", "eval": "held-out.jsonl"},
        train={"method": "full", "epochs": 150, "batch_size": 9, "learning_rate": 3e-3},
        engines=[{"backend": backend}],
        benchmark={"metrics": ["exact_match", "chrf", "tool_call"], "concurrency": []},
    )
    write_jsonl(project.folder / "rows.jsonl", rows("1") + rows("2") + rows("3"))
    write_jsonl(project.folder / "held-out.jsonl", rows("4"))

    result = project.run()

    perfect = {"exact_match": 1.0, "chrf": 1.0, "tool_call": 1.0}
    assert result["tuned"]["quality"] == result["engines"][0]["quality"] == perfect
    assert result["base"]["quality"]["exact_match"] == 0
    with tunelathe.load_engine("latest") as engine:
        reasoned, called = engine.chat("4 Why?"), engine.chat("4 Where?", tools=TOOLS)
        assert (engine.chat("4 Late?"), reasoned, reasoned.reasoning) == ("No.", "Fog.", "It is grey.")
    assert (called.content, called.tool_calls) == ("", [{"type": "function", "function": FIND}])
    assert "north" in called
    said = command("chat", "-p", "4 Why?")
    assert (said.stdout, said.stderr.partition("Confidence ")[0]) == ("Fog.\n", "It is grey.\n")
    answer = {"role": "assistant", "content": "Fog.", "reasoning_content": "It is grey."}
    assert document("chat", "-p", "4 Why?")["messages"][1] == answer
