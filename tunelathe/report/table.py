"""Lays a run's summary out as rows of text, for the terminal and for Prefect's UI alike."""

import functools
from typing import Any

from tunelathe.pipeline.result import measures_agreement, models_in, replay_ms
from tunelathe.recipe.benchmark import JUDGE

_WEAKEST = 3


def result_rows(summary: dict[str, Any]) -> list[list[str]]:
    """A heading row, then one for each model and each of its loads. Empty columns are left out."""
    rows: list[dict[str, str]] = []
    heading = functools.partial(metric_heading, is_agreement=measures_agreement(summary))
    for model in models_in(summary):
        first = {"model": model["name"]}
        first |= {heading(metric): percent(value) for metric, value in (model["quality"] or {}).items()}
        if (lost := summary.get("model_labelled", {}).get("eval_rows_lost")) and model.get("rows"):
            first["rows the teacher lost"] = f"{lost:,} of {lost + model['rows']:,}"
        if "loss" in model:
            first["loss"] = f"{model['loss']:.3f}"
        if model.get("bytes"):
            first["size"] = size_text(model["bytes"])
        if request := replay_ms(model):
            first["request"] = f"{request:,.1f} ms"
        loads = [_speed_cells(figures) for figures in model.get("speed", [])] or [{}]
        rows += [first | loads[0], *loads[1:]]
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    return [headings, *([row.get(heading, "") for heading in headings] for row in rows)] if rows else []


def evaluation_rows(results: list[dict[str, Any]]) -> list[list[str]]:
    """A heading row, then each model's scores with their 95% intervals."""
    metrics = list(dict.fromkeys(metric for model in results for metric in model["quality"] or ()))

    def score(model: dict[str, Any], metric: str) -> str:
        interval = model.get("intervals", {}).get(metric)
        spread = f" ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})" if interval else ""
        return percent((model["quality"] or {}).get(metric)) + spread

    rows = [["model", *map(metric_heading, metrics), "rows"]]
    return rows + [[m["name"], *(score(m, metric) for metric in metrics), f"{m.get('rows', 0):,}"] for m in results]


def difference_rows(quality: dict[str, dict[str, Any]]) -> list[list[str]]:
    """A heading row, then each metric of a comparison."""
    rows = [["metric", "before", "after", "points (95% interval)", "rows"]]
    for metric, each in quality.items():
        change = ""
        if each["rows"]:
            low, high = each["interval"]
            change = f"{100 * (each['after'] - each['before']):+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
        rows.append(
            [metric_heading(metric), percent(each["before"]), percent(each["after"]), change, f"{each['rows']:,}"]
        )
    return rows


def candidate_rows(summary: dict[str, Any]) -> list[list[str]]:
    """A heading row, then each candidate of a search. Nothing without one."""
    if not summary.get("candidates"):
        return []
    metric = summary["search"]["metric"]
    rows = [["candidate", f"validation {metric_heading(metric or 'score')}", "validation loss", "outcome"]]
    for each in summary["candidates"]:
        loss = "n/a" if each["loss"] is None else f"{each['loss']:.3f}"
        rows.append(
            [each["name"], percent(each["score"]), loss, "failed" if each["error"] else "chosen" * each["chosen"]]
        )
    return rows


def metric_heading(metric: str, *, is_agreement: bool = False) -> str:
    heading = "judge (a model's)" if metric == JUDGE else metric if ":" in metric else metric.replace("_", " ")
    return f"agreement by {heading}" if is_agreement else heading


def weak_spots(model: dict[str, Any]) -> list[str]:
    """A sentence each on the labels, confusions and fields that an average would hide."""
    lines = []
    for kind, measure, word in (("labels", "recall", "recall"), ("fields", "f1", "F1")):
        weak = sorted((each[measure], -each["rows"], name) for name, each in (model.get(kind) or {}).items())
        if shown := [f"{name} {share:.0%} ({-rows})" for share, rows, name in weak[:_WEAKEST] if share < 1]:
            lines.append(f"The weakest {kind} of {model['name']}, by {word} (and rows): {', '.join(shown)}.")
    if confusions := model.get("confusions"):
        worst = confusions[0]
        lines.append(
            f"Its commonest mistake is {worst['reply']!r} for {worst['answer']}, on {worst['rows']} of the rows."
        )
    return lines


def size_text(size: float | None) -> str:
    if size is None:
        return ""
    return (
        f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB" if size >= 1e6 else f"{size / 1e3:,.0f} kB"
    )


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def headline(quality: dict[str, float | None] | None) -> str:
    return next((f"{percent(value)} {metric}" for metric, value in (quality or {}).items()), "")


def step_count(summary: dict[str, Any]) -> str:
    """How many steps ran, of all that the run has a record of."""
    return f"{sum(step['status'] == 'ran' for step in summary['steps'])} of {len(summary['steps'])}"


def verdict(summary: dict[str, Any]) -> str | None:
    """The gate's decision in one sentence. Its `rules` give the figures."""
    gate, name = summary["gate"], summary["name"]
    if gate is None:
        return None
    if not gate["passed"]:
        return f"Refused: {gate['engine']} was not promoted, and the registry is unchanged."
    if gate["promoted"]:
        return f"Promoted: {gate['engine']} is version {gate['version']} of {name}, and now {name}@{gate['alias']}."
    if gate["alias"]:
        return f"Passed: {gate['engine']} is already {name}@{gate['alias']}, as version {gate['version']}."
    return f"Passed: {gate['engine']} meets every rule. The recipe promotes nothing."


def _speed_cells(figures: dict[str, Any]) -> dict[str, str]:
    def median(name: str) -> str:
        return "" if figures[name]["p50"] is None else f"{figures[name]['p50']:,.1f} ms"

    return {
        "at once": str(figures["concurrency"]),
        "tokens/s": f"{figures['output_tokens_per_s']:,.0f}",
        "first token": median("ttft_ms"),
        "per token": median("tpot_ms"),
    } | ({"speed-up": f"{figures['speedup']:.1f}x"} if figures.get("speedup") else {})
