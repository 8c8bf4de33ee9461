"""An export's model card: how to run it, how it is asked, what it was made from, and what was measured."""

import json

from tunelathe.pipeline.records import RunRecord
from tunelathe.pipeline.result import RunResult
from tunelathe.recipe.benchmark import metric_name
from tunelathe.recipe.train import Train
from tunelathe.registry.defaults import defaults_facts, defaults_of
from tunelathe.registry.export_format import MEASURED, PROGRAM, REQUIREMENTS
from tunelathe.registry.lineage import lineage_of
from tunelathe.registry.reference import ResolvedReference
from tunelathe.report.markdown import escape, table
from tunelathe.report.table import result_rows
from tunelathe.store.store import Store
from tunelathe.store.version import Version

_RUNNING = f"""In this folder, with Python 3.11 or later, where TUNELATHE is tunelathe's checkout or its wheel:

```sh
pip install --requirement {REQUIREMENTS}
pip install --no-deps TUNELATHE
tunelathe check .            # the files are whole, and this machine computes what was exported
python {PROGRAM} "A question"
tunelathe serve .            # OpenAI's API
```"""
_PROGRAMS = {
    "gguf": "It also needs llama.cpp's `llama-server` on PATH.",
    "tensorrt-llm": "It also needs the release of TensorRT-LLM and the kind of GPU that built it.",
}
_ANY_RUNTIME = [
    "It gives no confidence and defers nothing, so no error budget holds.",
    "Its arithmetic can differ in the last digits, which changes a reply where two choices are almost equally likely.",
]
_TOKENIZER = "Its own tokenizer may split some texts otherwise. Send it token ids that were made with tokenizer.json."
_DIFFERENCES = {
    "onnx": "onnxruntime-genai reads neither the prefix nor the drafts, so a quantized engine rounds otherwise.",
    "gguf": "llama-server and Ollama may apply penalties, drafts or a cache type from their own settings.",
}


def model_card(
    store: Store, resolved: ResolvedReference, record: RunRecord | None, *, has_defaults: bool, stands_alone: bool
) -> str:
    version = resolved.version
    header: dict[str, object] = {"tags": ["tunelathe"]}
    parts = [f"# {escape(resolved.reference)}", f"The digest of this version in its store is `{version.digest}`."]
    if stands_alone:
        parts += ["## How to run it", _RUNNING, _PROGRAMS.get(_backend(version), "")]
    if record is None:
        parts.append("It was imported, so its training is not recorded.")
    else:
        lineage = lineage_of(store, record)
        train = Train.model_validate(record.recipe["train"]).model_dump()
        train["rewards"] = list(map(metric_name, train["rewards"]))  # a path may be private
        if lineage.model.commit:
            header["base_model"] = lineage.model.source
        facts = [("recipe", record.name), ("run", f"{record.run}, started {record.started}")]
        facts += lineage.facts(whole_paths=False)
        asking = defaults_facts(store, record)
        parts += ["## How to ask it", table([["what", "default"], *map(list, asking)])]
        parts.append(record.kind.usage(has_defaults=has_defaults))
        if stands_alone:
            parts += ["## In another runtime", _in_another_runtime(version, dict(asking))]
        parts += ["## Made from", table([["what", "which"], *map(list, facts)])]
        parts += ["The base model's licence and those of the data apply to these weights."]
        if rows := result_rows(RunResult.of(record)):
            parts += ["## Measured on held-out rows", table(rows)]
        asked = defaults_of(store, version).model_dump(exclude={"several"})
        # Indented JSON cannot close the fence: each of its lines begins with a brace, a quote or a value.
        settings = json.dumps({"defaults": asked, "train": train, "engine": version.engine}, indent=2)
        parts += ["## Settings", f"```json\n{settings}\n```"]
    front = "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items())
    return f"---\n{front}---\n\n" + "\n\n".join(filter(None, parts)) + "\n"


def _backend(version: Version) -> str:
    return version.engine_settings.backend if version.engine_settings else ""


def _in_another_runtime(version: Version, asking: dict[str, str]) -> str:
    """Where the replies of a runtime that loads these files by itself can differ from those that were scored."""
    differences = list(_ANY_RUNTIME)
    if "longest reply" in asking:  # it writes text
        differences.append(f"It does not keep replies to the constraint in {MEASURED}/, if there is one.")
        differences.append(f"It does not cut a reply off after {asking['longest reply']}, or mend a broken tool call.")
        differences += [_TOKENIZER, _DIFFERENCES.get(_backend(version), "")]
    else:
        differences.append("You must build and cut the text as the table above says.")
    lead = "The figures below are for tunelathe's own way of asking. A plain runtime's replies can differ:"
    return "\n".join([lead, "", *(f"- {each}" for each in differences if each)])
