"""Checks `plan`: its time and memory on large models, and its estimates against what really happens.

python -m benchmarks.estimates [plans] [memory] [sizes]
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks.measuring import DATA, MODEL, measure, report, tunelathe
from tests.support.published import MODELS

# The step alone in a process, as on a pool. Its inputs are those of a run that stopped before it.
_ONE_STEP = """
import sys
from tunelathe import api
from tunelathe.pipeline.execute import execute
from tunelathe.pipeline.records import find_run
from tunelathe.pipeline.run import Observer, Run
from tunelathe.site.model import Site
from tunelathe.store.store import open_store
record = find_run(open_store(), "latest")
record.until = None
run = Run(Site(), open_store(), record, Observer())
run.reuse()
(step,) = (step for step in run.steps.values() if step.name == sys.argv[1])
execute(run.request(step), run.store, lambda _: None)
"""
_LARGER = """
import shutil, sys, torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM
sizes = dict(hidden_size=960, intermediate_size=2560, num_hidden_layers=36)
sizes |= dict(num_attention_heads=15, num_key_value_heads=5)
model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(sys.argv[1], **sizes), dtype=torch.bfloat16)
model.save_pretrained(sys.argv[2])
for name in ("tokenizer.json", "tokenizer_config.json"):
    shutil.copy(hf_hub_download(sys.argv[1], name), sys.argv[2])
"""


def write_recipe(folder: Path, model: object, **settings: object) -> Path:
    lines = (DATA / "gsm8k" / "train_first_half.jsonl").read_text().splitlines()
    (folder / "rows.jsonl").write_text("\n".join(random.Random(0).sample(lines, 16)))
    recipe = {"model": str(model), "data": {"train": "rows.jsonl", "holdout": 0}, "engines": []}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe | settings))
    return folder / "recipe.yaml"


def planned(recipe: Path, home: Path) -> dict[str, dict]:
    steps = json.loads(tunelathe("plan", recipe, "--json", TUNELATHE_HOME=home).output)["steps"]
    return {step["name"]: step for step in steps}


def close(what: str, estimated: float, measured: float, share: float) -> bool:
    text = (
        f"{what}: estimated {estimated / 1e6:,.1f} MB, measured {measured / 1e6:,.1f} ({estimated / measured - 1:+.0%})"
    )
    return report(text, abs(estimated / measured - 1) <= share)


def plans(folder: Path):
    for name, (config, published) in MODELS.items():
        (folder / "config.json").write_text(json.dumps(config))
        done = tunelathe("plan", write_recipe(folder, folder / "config.json"), "--json", TUNELATHE_HOME=folder / "home")
        count = json.loads(done.output)["model"]["parameters"]
        text = f"{name}: {done.seconds:.1f} s, {done.megabytes:,.0f} MB, {count:,} ({count / published - 1:+.2%})"
        yield report(text, done.seconds < 20 and done.megabytes < 1500 and abs(count / published - 1) < 0.01)


def memory(folder: Path):
    home = folder / "home"
    measure("-c", _LARGER, MODEL, folder / "larger")
    for name, model in (("135M", MODEL), ("401M", folder / "larger")):
        for method in ("lora", "full"):
            recipe = write_recipe(folder, model, train={"method": method, "epochs": 1})
            estimates = planned(recipe, home)
            tunelathe("run", recipe, "--until", "tokenize", TUNELATHE_HOME=home)
            peak = measure("-c", _ONE_STEP, "adapter", TUNELATHE_HOME=home).megabytes
            yield close(f"{name}, {method}", estimates["adapter"]["memory_bytes"], peak * 1e6, 0.25)
            if method == "lora":
                peak = measure("-c", _ONE_STEP, "model", TUNELATHE_HOME=home).megabytes
                print(
                    f"       merged: {estimates['model']['artifact_bytes'] / 1e6:,.0f} MB, at a peak of {peak:,.0f} MB"
                )


def sizes(folder: Path):
    kinds = {"onnx": ["int8", "int4", "none"], "gguf": ["f16", "q8_0", "q4_0", "q4_k_m"]}
    engines = [{"backend": backend, "quantization": each} for backend in kinds for each in kinds[backend]]
    recipe, home = (
        write_recipe(folder, MODEL, train={"max_steps": 1, "batch_size": 1}, engines=engines),
        folder / "home",
    )
    estimates = planned(recipe, home)
    result = json.loads(tunelathe("run", recipe, "--until", "build", "--json", TUNELATHE_HOME=home).output)
    for step in result["steps"]:
        listings = [
            json.loads((home / "store/blobs" / d[:2] / d).read_text())["files"] for d in step["outputs"].values()
        ]
        size = sum(entry["size"] for listing in listings for entry in listing.values())
        yield close(step["name"], estimates[step["name"]]["artifact_bytes"], size, 0.1)


if __name__ == "__main__":
    held = []
    for part in (plans, memory, sizes):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            with tempfile.TemporaryDirectory() as scratch:
                held += part(Path(scratch))
    sys.exit(0 if held and all(held) else "A target was missed.")
