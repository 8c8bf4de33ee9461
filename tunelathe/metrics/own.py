"""Users' own metrics, from a file or from an installed plug-in: `(reply, answer, row)` gives 0 to 1, or None."""

import contextlib
import copy
import importlib.metadata
import numbers
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunelathe.errors import InputError, describe, suggestion
from tunelathe.files import temporary_folder
from tunelathe.metrics.built_in import METRICS
from tunelathe.recipe.benchmark import JUDGE
from tunelathe.store.sources import fetch_file
from tunelathe.work.base import PinnedFile
from tunelathe.work.kinds import Quality

GROUP = "tunelathe.metrics"

OwnMetric = Callable[[str, str, dict[str, Any]], Any]


def plugin_version(name: str) -> str:
    """The package and version that offer a metric, which stand for its code in keys."""
    package = _plugin(name).dist
    return f"{package.name} {package.version}" if package else ""


def load_own_metrics(work: Quality) -> dict[str, OwnMetric]:
    loaded = {}
    for name in (*work.files, *work.plugins):
        if name in work.plugins and (found := plugin_version(name)) != work.plugins[name]:
            raise InputError(
                f"The run began with {work.plugins[name]}, and this machine has {found}. Install the same."
            )
        try:
            loaded[name] = _from_file(work.files[name], name) if name in work.files else _plugin(name).load()
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(f"The metric {name} cannot be loaded. {describe(error)}") from error
    return loaded


def own_score(name: str, metric: OwnMetric, reply: str, answer: str, row: dict[str, Any], place: str) -> float | None:
    """One row's score. A metric that raises, or leaves 0 to 1, stops the step and shows the row and its `place`."""
    try:
        score = metric(reply, answer, copy.deepcopy(row))
        score = score.item() if hasattr(score, "item") else score  # NumPy's and torch's
        if score is None or (isinstance(score, numbers.Real) and 0 <= float(score) <= 1):
            return score if score is None else float(score)
        fault = f"gave {score!r:.80}, and must give a number from 0 to 1, or None"
    except (Exception, SystemExit) as error:
        fault = f"raised {describe(error)}"
    facts = {"reply": reply, "answer": answer, "row": row}
    raise InputError(
        f"On {place}, the metric {name} {fault}. What is finished is stored: repair it, and run again."
        + "".join(f"\n  {label + ':':<8}{value!r:.300}" for label, value in facts.items())
    )


def _plugin(name: str) -> importlib.metadata.EntryPoint:
    offered = importlib.metadata.entry_points(group=GROUP)
    if name not in offered.names:
        raise InputError(f"There is no metric '{name}'. {suggestion(name, [*METRICS, JUDGE, *offered.names])}")
    return offered[name]


def _from_file(file: PinnedFile, name: str) -> OwnMetric:
    """Run a copy, so that only what is in the key can be imported from beside it."""
    file_name, _, function = name.rpartition(":")
    with temporary_folder() as folder, contextlib.redirect_stdout(sys.stderr):
        fetch_file(file, path := Path(folder, file_name))
        names = runpy.run_path(str(path))
    if not callable(metric := names.get(function)):
        raise InputError(f"{file_name} has no function '{function}'. Define {function}(reply, answer, row) there.")
    return metric  # type: ignore[no-any-return]
