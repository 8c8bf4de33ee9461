"""The part of a run's summary that may leave the store, from which every message, event and MLflow copy is made.

It lists what is known to hold no text of a row, so whatever is added to a summary stays in the store until listed here.
"""

from collections.abc import Iterable
from typing import Any

from tunelathe.pipeline.records import RunRecord
from tunelathe.pipeline.result import summarize
from tunelathe.report.html import report_file

_RUN_KEYS = ("run", "name", "status", "started", "finished", "flow_run", "store", "model_labelled", "search")
_MODEL_KEYS = (
    "name", "quality", "intervals", "stopped", "rows", "loss", "macro_f1", "no_label_rows", "sources", "judge",
    "bytes", "fidelity", "speed", "replay", "hardware", "load_seconds", "prompt_tokens", "output_tokens",
)  # fmt: skip
_STEP_KEYS = ("stage", "name", "key", "status", "seconds", "pool")
_CANDIDATE_KEYS = ("name", "settings", "chosen", "score", "loss")


def sendable_summary(record: RunRecord, store_url: str) -> dict[str, Any]:
    summary = summarize(record, store_url)
    sendable = _only(_RUN_KEYS, summary)
    sendable |= {name: _only(_MODEL_KEYS, summary[name]) for name in ("teacher", "base", "tuned") if name in summary}
    for name, keys in (("engines", _MODEL_KEYS), ("steps", _STEP_KEYS), ("candidates", _CANDIDATE_KEYS)):
        sendable[name] = [_only(keys, each) for each in summary.get(name, [])]
    return sendable | {
        "gate": record.gate and _sendable_verdict(record.gate),
        "error": record.outline,
        "report": None if record.status == "failed" else f"{store_url}/{report_file(record.run)}",
    }


def _sendable_verdict(gate: dict[str, Any]) -> dict[str, Any]:
    rules = [rule | {"text": rule["outline"], "figures": {}} if rule.get("outline") else rule for rule in gate["rules"]]
    return gate | {"rules": rules, "reasons": [rule["text"] for rule in rules if not rule["passed"]]}


def _only(keys: Iterable[str], values: dict[str, Any]) -> dict[str, Any]:
    return {key: values[key] for key in keys if key in values}
