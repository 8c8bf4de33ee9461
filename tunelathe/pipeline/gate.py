"""Judges what a run built, and promotes it. A promotion lands only if the registry is still as it was when judged."""

import time
from typing import Any

from tunelathe.data.predictions import PREDICTIONS, parse_predictions
from tunelathe.evaluate.gate import Finding, comparisons, limits, rows_left_out
from tunelathe.pipeline.records import Promotion, RunRecord, StepRecord, gate_step
from tunelathe.pipeline.rivals import rivals_of, ways_to_score
from tunelathe.pipeline.run import Run
from tunelathe.pipeline.summary import summarize
from tunelathe.pipeline.versions import made_by, rollback_of, version_of
from tunelathe.recipe.gate import Gate
from tunelathe.store import registry
from tunelathe.store.leases import apart_from_gc
from tunelathe.store.registry import Log, Version
from tunelathe.store.store import Store
from tunelathe.work.base import comes_by


def is_due(run: Run) -> bool:
    """A run in which anything failed promotes nothing."""
    return bool(run.recipe.gate) and comes_by("gate", run.record.until) and not run.errors and run.record.gate is None


def add_rival_steps(run: Run, log: Log | None = None) -> bool:
    """Add the steps that must be done before the gate can decide, and say whether there are any."""
    log, candidate = log or registry.read_log(run.store, run.record.name), version_of(run.record, None)
    tried = {step.name: step.status for step in run.record.steps}
    wanted = [
        next((step for step in ways_to_score(run, rival) if tried.get(step.name) != "failed"), None)
        for rival in rivals_of(run, log).values()
        if rival.digest != candidate.digest
    ]
    missing = {step.name: step for step in wanted if step and step.name not in tried}
    run.steps |= missing
    return bool(missing) and not run.errors


def decide(run: Run) -> None:
    """Leaves the gate due when another run promoted first, since that version must be scored too."""
    gate, start, candidate = run.recipe.gate, time.monotonic(), version_of(run.record, None)
    assert gate is not None
    log = registry.read_log(run.store, run.record.name)
    if add_rival_steps(run, log) or run.errors:
        return
    findings = _limits(run, gate, candidate) + _against_rivals(run, gate, log, candidate)
    is_current = log.aliases.get(gate.promote or "", 0) == log.number_of(candidate)
    if not is_current and (rollback := rollback_of(run.store, log, candidate, run.record)):
        text = (
            f"This is version {rollback.replaced}, which {rollback.who} rolled back on {rollback.when[:10]}, so it is "
            "never promoted automatically. Change the data or the recipe, or use `tunelathe promote`."
        )
        findings.insert(0, Finding(rule="rolled_back", passed=False, text=text))
    passed, change = all(finding.passed for finding in findings), None
    if passed and gate.promote:
        change = log.promotion(candidate, gate.promote, " ".join(["Passed the gate.", *(f.text for f in findings)]))
    verdict = {
        "passed": passed,
        "reasons": [finding.text for finding in findings if not finding.passed],
        "promoted": change is not None,
        "engine": candidate.title,
        "metric": run.recipe.gate_metric,
        "alias": gate.promote,
        "version": change.version if change else log.number_of(candidate),
        "rules": [finding.model_dump() for finding in findings],
    }
    if change:
        run.record.promotion = Promotion(change=change.id, gate=verdict)
        run.save()
        with apart_from_gc(run.store):
            if not registry.append(run.store, log, change):
                return
    run.record.gate, run.record.promotion = verdict, None
    run.add(gate_step(verdict, time.monotonic() - start))


def predictions_of(store: Store, step: StepRecord | None) -> list[dict[str, Any]]:
    if step is None or "predictions" not in step.outputs:
        return []
    return parse_predictions(store.blobs.read_file(step.outputs["predictions"], PREDICTIONS))


def _limits(run: Run, gate: Gate, candidate: Version) -> list[Finding]:
    summary, metric = summarize(run.record, ""), run.recipe.gate_metric
    loads = [load for engine in summary["engines"] if engine["name"] == candidate.title for load in engine["speed"]]
    load = next((each for each in loads if gate.concurrency in (None, each["concurrency"])), None)
    score, tuned = ((quality or {}).get(metric) for quality in (candidate.quality, summary["tuned"]["quality"]))
    return limits(gate, metric, score, tuned, load)


def _against_rivals(run: Run, gate: Gate, log: Log, candidate: Version) -> list[Finding]:
    metric, findings = run.recipe.gate_metric, []
    done = {step.name: step for step in run.record.steps if step.status != "failed"}
    own = (
        f"{candidate.title if candidate.engine else 'tuned'}:{'likelihood' if metric == 'pair_accuracy' else 'quality'}"
    )

    for alias, rival in rivals_of(run, log).items():
        title = f"{alias} (version {rival.number})"
        if rival.digest == candidate.digest:
            findings.append(Finding(rule="no_regression", passed=True, text=f"This is the same as {title}."))
            continue
        scored = next((step.name for step in ways_to_score(run, rival) if step.name in done), None)
        sides = (predictions_of(run.store, done.get(name or "")) for name in (own, scored))
        finding, *further = comparisons(metric, gate.margin, title, *sides)
        faults = [step.error for step in run.record.steps if step.error and step.name.startswith(f"v{rival.number}:")]
        cause = f" ({faults[-1].splitlines()[0].rstrip('.')})" if faults else ""
        if scored is None:
            finding.text += f" It could not be scored{cause}. To replace it anyway, use `tunelathe promote`."
        elif rival.engine and ":weights:" in scored:
            finding.text += f" Its engine no longer loads{cause}, so it was scored by its merged weights."
        finding.figures |= {"alias": alias, "version": rival.number, "steps": [own, scored]}
        findings += [finding, *further]
        ours, theirs = _share_left_out(run.record), _share_left_out(made_by(run.store, rival))
        if ours and theirs is not None and (lost := rows_left_out(gate.margin, title, ours, theirs)):
            findings.append(lost)
        elif ours:
            finding.text += f" {ours:.1%} of the held-out rows were left out when tokenizing."
    skipped = Finding(rule="no_regression", passed=True, text="No version is in production, so none was compared.")
    return findings or [skipped]


def _share_left_out(record: RunRecord | None) -> float | None:
    figures = record.step("tokens").metrics if record else {}
    lost = figures.get("eval_rows_left_out")
    return lost and lost / (lost + figures["eval_rows"])
