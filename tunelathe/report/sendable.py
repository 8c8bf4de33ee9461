"""The part of a run's result that may leave the store, from which every message, event and MLflow copy is made.

It lists what is known to hold no text of a row, so whatever is added to a result stays in the store until listed here.
"""

from typing import Any

from tunelathe.pipeline.records import RunRecord
from tunelathe.pipeline.result import RunResult

_MODEL = {
    "name", "quality", "intervals", "stopped", "rows", "loss", "macro_f1", "no_label_rows", "sources", "judge",
    "bytes", "fidelity", "speed", "replay", "hardware", "load_seconds", "prompt_tokens", "output_tokens",
}  # fmt: skip
_RUN = ("run", "name", "kind_name", "status", "started", "finished", "flow_run", "store", "model_labelled", "search")
_SENDABLE: dict[str, Any] = {
    **dict.fromkeys(_RUN, True),
    **dict.fromkeys(("teacher", "baseline", "base", "tuned"), _MODEL),
    "engines": {"__all__": _MODEL},
    "steps": {"__all__": {"stage", "name", "subject", "role", "variant", "key", "status", "seconds", "pool"}},
    "candidates": {"__all__": {"name", "settings", "chosen", "score", "loss"}},
}


def sendable_result(record: RunRecord, store_url: str) -> RunResult:
    listed = RunResult.of(record, store_url).model_dump(include=_SENDABLE)
    return RunResult(**listed, gate=record.gate and record.gate.sendable(), error=record.outline)
