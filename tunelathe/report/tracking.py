"""Copies a finished run to the site's MLflow server: its settings, loss curve, scores and verdict."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunelathe.errors import InputError, describe
from tunelathe.pipeline.figures import Training
from tunelathe.pipeline.records import RunRecord
from tunelathe.pipeline.result import RunResult
from tunelathe.report.html import report_file
from tunelathe.report.sendable import sendable_result
from tunelathe.report.table import verdict
from tunelathe.site.model import Mlflow
from tunelathe.store.store import Store

if TYPE_CHECKING:
    from mlflow import MlflowClient

_RUN_TAG = "tunelathe.run"
_LONGEST_VALUE = 6000
_CLIENT_SETTINGS = {
    "MLFLOW_CONFIGURE_LOGGING": "false",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # Its own settings keep trying a server that is down for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
}


def track(settings: Mlflow | None, store: Store, record: RunRecord) -> list[str]:
    """Copy a run to MLflow, if the site has one. If that fails, return a notice: the store has it all anyway."""
    if settings is None:
        return []
    try:
        with _client_settings():
            return _copy(settings, store, record)
    except InputError as error:
        return [f"The run was not sent to MLflow. {error}"]
    except ModuleNotFoundError as error:
        return [f"The run was not sent to MLflow, since {error.name} is missing: pip install mlflow-skinny."]
    except Exception as error:  # it raises those of requests, boto3 and others besides its own
        return [f"The run was not sent to MLflow. Check the server at {settings.uri}, and its login. {_cause(error)}"]


def _cause(error: BaseException) -> str:
    """The system's error where there is one, such as a refused connection. MLflow wraps that four times."""
    innermost = error
    while inner := innermost.__cause__ or innermost.__context__:
        innermost = inner
    return " ".join(describe(innermost if isinstance(innermost, OSError) else error).split())[:300]


@contextmanager
def _client_settings() -> Iterator[None]:
    """Set the variables that the user has not, and only meanwhile: their program may use MLflow too."""
    added = _CLIENT_SETTINGS.keys() - os.environ.keys()
    os.environ.update({name: _CLIENT_SETTINGS[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _copy(settings: Mlflow, store: Store, record: RunRecord) -> list[str]:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param, RunTag

    client = MlflowClient(settings.uri)
    result = sendable_result(record, store.url)
    started, finished = _milliseconds(record.started), _milliseconds(record.finished or record.started)
    experiment = _experiment_id(client, settings.experiment or record.name)
    # A retried run fills in the copy that it has. MLflow passes over a point that it already holds.
    earlier = client.search_runs([experiment], f"tags.`{_RUN_TAG}` = '{record.run}'")
    copy = earlier[0] if earlier else client.create_run(experiment, started, {_RUN_TAG: record.run}, record.run)
    points = _points(RunResult.of(record).training, result)
    client.log_batch(
        copy.info.run_id,
        [Metric(_key(key), value, started, step) for key, value, step in points],
        [Param(_key(key), _value(value)) for key, value in _flattened(record.recipe)],
        [RunTag(f"tunelathe.{key}", _value(value)) for key, value in _tags(result).items() if value],
    )
    client.set_terminated(copy.info.run_id, "FAILED" if record.status == "failed" else "FINISHED", finished)
    return _upload_summary(client, copy.info.run_id, result)


def _experiment_id(client: "MlflowClient", name: str) -> str:
    """The experiment with that name, which is made if there is none."""
    from mlflow.exceptions import MlflowException

    found = client.get_experiment_by_name(name)
    if found is None:
        try:
            return client.create_experiment(name)
        except MlflowException as error:
            if error.error_code == "INVALID_PARAMETER_VALUE":
                raise InputError(f"Set mlflow.experiment to a name that the server takes. {_cause(error)}") from error
            found = client.get_experiment_by_name(name)  # another run may have just made it
            if found is None:
                raise
    if found.lifecycle_stage == "deleted":
        raise InputError(f"The experiment '{name}' was deleted there. Restore it, or set mlflow.experiment to another.")
    return str(found.experiment_id)


def _upload_summary(client: "MlflowClient", run_id: str, result: RunResult) -> list[str]:
    """It fails apart from the rest, since a server may have its clients write files straight to a bucket."""
    lacking = "The run is in MLflow without its summary.json"
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "summary.json").write_text(json.dumps(result.to_json(), indent=2))
            client.log_artifacts(run_id, folder)
    except ModuleNotFoundError as error:
        return [f"{lacking}, since the experiment's artifact store needs the module {error.name}. Install that."]
    except Exception as error:
        return [f"{lacking}. Check the experiment's artifact store, and its login. {_cause(error)}"]
    return []


def _points(training: Training, result: RunResult) -> Iterator[tuple[str, float, int]]:
    """Every figure of a run, as its name, its value and its step of training."""
    yield from (("train/loss", loss, step) for step, loss in enumerate(training.losses, 1))
    yield from (("train/held_out_loss", point.loss, point.step) for point in training.evaluations)
    for model in result.models:
        figures = (model.quality or {}) | {"loss": model.loss, "bytes": model.bytes}
        figures |= {f"tokens_per_s_at_{load.concurrency}": load.output_tokens_per_s for load in model.speed}
        # One key for either kind of baseline, so that runs can be charted together. A tag says which it was.
        owner = "baseline" if model is result.baseline else model.name
        yield from ((f"{owner}/{name}", value, 0) for name, value in figures.items() if value is not None)


def _tags(result: RunResult) -> dict[str, object]:
    return result.model_dump(include={"name", "status", "error", "store", "flow_run"}) | {
        "report": None if result.status == "failed" else f"{result.store}/{report_file(result.run)}",
        "verdict": verdict(result),
        "rules": result.gate and " ".join(rule.text for rule in result.gate.rules),
        "baseline": result.baseline and result.baseline.name,
        "version": result.gate and result.gate.version,
    }


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The settings that have a value, by the dotted keys that `--set` takes."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value


def _key(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)[:250]


def _value(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]


def _milliseconds(moment: str) -> int:
    return round(1000 * datetime.fromisoformat(moment).timestamp())
