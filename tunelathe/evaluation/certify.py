"""The step that sets a model's threshold on the calibration rows, and measures it on the held-out rows."""

from pathlib import Path
from typing import Any

import numpy as np

from tunelathe.data.log_files import is_feedback
from tunelathe.data.predictions import PREDICTIONS, stream_rows, write_rows
from tunelathe.files import read_json
from tunelathe.metrics.confidence import (
    auroc,
    calibration_error,
    certified_threshold,
    error_against_coverage,
    fit_confidence,
)
from tunelathe.metrics.prediction import Prediction
from tunelathe.recipe.defer import too_few_rows
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.certificate import CERTIFICATE_FILE, Certificate
from tunelathe.work.kinds import Certify


def certify(work: Certify, inputs: Inputs, context: Context) -> Result:
    """Its inputs are scored replies: to the `calibration` rows, and to any `validation` and `held_out` rows."""
    held_out = _predictions(inputs.get("held_out"))
    calibration = _random_sample(_predictions(inputs["calibration"]), held_out)
    certificate = _fitted(inputs, work.metric)
    confidences = [_confidence(certificate, row) or 0 for row in calibration]
    is_wrong = [row.is_wrong(work.metric) for row in calibration]
    threshold = certified_threshold(confidences, is_wrong, work.max_error)
    certificate = certificate.model_copy(update={"max_error": work.max_error, "threshold": threshold})
    if threshold is None:
        context.notices += too_few_rows(len(calibration), work.max_error, are_split_off=work.are_split_off) or [
            "Even the surest replies are wrong too often for defer.max_error, so every request is deferred. "
            "Train on more rows, or raise defer.max_error."
        ]
    figures: dict[str, Any] = {"max_error": work.max_error, "threshold": threshold}
    figures |= {"calibration_rows": len(calibration), "coverage": None, "error": None}
    if not held_out:
        return Result({}, {"certificate": certificate.model_dump(), "defer": figures})
    decided = [_decided(certificate, row) for row in stream_rows(inputs["held_out"] / PREDICTIONS)]
    figures |= _measured(decided, np.array([not row.is_wrong(work.metric) for row in held_out]))
    outputs = {"predictions": write_rows(context.folder("predictions"), PREDICTIONS, decided)}
    return Result(outputs, {"certificate": certificate.model_dump(), "defer": figures})


def _predictions(folder: Path | None) -> list[Prediction]:
    return list(map(Prediction.model_validate, stream_rows(folder / PREDICTIONS))) if folder else []


def _random_sample(rows: list[Prediction], held_out: list[Prediction]) -> list[Prediction]:
    """Each prompt once, without those that judge, and without feedback, which people give of what went wrong."""
    judged = {row.prompt for row in held_out}
    fit = (row for row in rows if row.prompt not in judged and not is_feedback(row.file or ""))
    return list({row.prompt: row for row in fit}.values())


def _fitted(inputs: Inputs, metric: str) -> Certificate:
    """A model that goes on to learn its validation rows has had its confidence fitted in training."""
    if "adapter" in inputs:
        return Certificate(**read_json(inputs["adapter"] / CERTIFICATE_FILE))
    rows = [row for row in _predictions(inputs.get("validation")) if row.evidence and row.stopped]
    return fit_confidence([row.evidence or () for row in rows], [not row.is_wrong(metric) for row in rows])


def _confidence(certificate: Certificate, row: Prediction) -> float | None:
    return certificate.confidence(row.evidence, is_whole=row.stopped)


def _decided(certificate: Certificate, row: dict[str, Any]) -> dict[str, Any]:
    confidence = _confidence(certificate, Prediction.model_validate(row))
    return row | {"confidence": confidence, "deferred": certificate.defers(confidence)}


def _measured(rows: list[dict[str, Any]], is_right: np.ndarray) -> dict[str, Any]:
    confidences = np.array([row["confidence"] or 0.0 for row in rows])
    is_answered = ~np.array([row["deferred"] for row in rows])
    is_error = is_answered & ~is_right
    return {
        "rows": len(rows),
        "coverage": float(is_answered.mean()),
        "error": float(is_error.mean()),
        "error_if_answered": float(is_error.sum() / is_answered.sum()) if is_answered.any() else None,
        "accuracy": float(is_right.mean()),
        "mean_confidence": float(confidences.mean()),
        "calibration_error": calibration_error(confidences, is_right),
        "auroc": auroc(confidences, is_right),
        "curve": error_against_coverage(confidences, is_right),
    }
