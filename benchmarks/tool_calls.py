"""Teaches SmolLM2-135M-Instruct tool calls under Qwen3's chat template, and checks the `tool_call` score.

    python -m benchmarks.tool_calls [--store FOLDER]

Each reply is scored again here, straight from its text and the file, with none of tunelathe's parsing.
The data is the drone set of OpenAI's cookbook (MIT), and the template is from TRL's package.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

import yaml

import tunelathe
from benchmarks.measuring import DATA, MODEL
from tests.support.templates import template

ROWS = DATA / "openai-cookbook" / "drone_training.jsonl"


def expected_calls() -> dict[str, dict[str, object]]:
    chats = [json.loads(line)["messages"] for line in ROWS.read_text(encoding="utf-8").splitlines()]
    functions = {chat[1]["content"]: chat[2]["tool_calls"][0]["function"] for chat in chats}
    return {question: call | {"arguments": json.loads(call["arguments"])} for question, call in functions.items()}


def is_right(reply: str, call: dict[str, object]) -> bool:
    try:
        return [json.loads(text) for text in re.findall(r"<tool_call>(.*?)</tool_call>", reply, re.DOTALL)] == [call]
    except ValueError:
        return False


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store")
    recipe = {
        "name": "drone",
        "model": {"source": MODEL, "chat_template": template("qwen3")},
        "data": {"train": str(ROWS), "holdout": 0.25},
        "train": {"epochs": 4, "learning_rate": 2e-3},
        "benchmark": {"metrics": ["tool_call"], "concurrency": []},
    }
    calls, agrees = expected_calls(), True
    with tempfile.TemporaryDirectory() as scratch:
        store = parser.parse_args().store or f"{scratch}/store"
        Path(scratch, "recipe.yaml").write_text(yaml.safe_dump(recipe), encoding="utf-8")
        result = tunelathe.run(scratch, store=store)
        for name in ("base", "tuned", "onnx-int8"):
            folder = tunelathe.export(result["run"], f"{name}:quality", Path(scratch, name), store=store)
            rows = list(map(json.loads, (folder / "predictions.jsonl").read_bytes().splitlines()))
            scores = [row["scores"]["tool_call"] for row in rows]
            checked = [is_right(row["reply"], calls[row["question"]]) for row in rows]
            agrees &= scores == checked
            print(f"{name}: tool_call {sum(scores):g} of {len(rows)}; scored again from the replies, {sum(checked)}")
    return agrees


if __name__ == "__main__":
    sys.exit(0 if main() else "The score is not what the replies deserve.")
