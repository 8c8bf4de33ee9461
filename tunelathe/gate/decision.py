"""Judges what a run built against the incumbents, and promotes it if the registry is still as it was when judged.

An incumbent is a version that the run must not fall behind. It is scored again, on today's held-out rows.
"""

import time
from collections.abc import Iterator

from tunelathe.errors import InputError
from tunelathe.gate.fastest import Contender, choose_fastest
from tunelathe.gate.rules import Finding, comparisons, label_drop, limits, rows_left_out
from tunelathe.pipeline.graph import scoring_steps
from tunelathe.pipeline.names import name_clash
from tunelathe.pipeline.records import Promotion, RunRecord, gate_step, made_by, predictions_of
from tunelathe.pipeline.result import replay_ms, summarize
from tunelathe.pipeline.run import Run
from tunelathe.recipe.engines import AnyEngine
from tunelathe.recipe.gate import PRODUCTION, USUAL_QUANTIZATION_LOSS, Gate
from tunelathe.registry.versions import rollback_of, version_of, versions_of
from tunelathe.site.machine import Place
from tunelathe.site.model import place
from tunelathe.store import registry
from tunelathe.store.leases import apart_from_gc
from tunelathe.store.registry import Log, Version
from tunelathe.work.base import Work, is_reached
from tunelathe.work.kinds import Generate, Likelihood
from tunelathe.work.step import EVAL_ROWS, TOKENIZE, TOKENIZER, TUNED, Role, Step, StepId, Subject


def is_due(run: Run) -> bool:
    """Whether the gate has yet to decide. A run in which anything failed promotes nothing."""
    return bool(run.recipe.gate) and is_reached("gate", run.record.until) and not run.errors and run.record.gate is None


def evidence(run: Run) -> list[StepId]:
    """The steps whose figures the gate reads."""
    subjects = (TUNED, *(_scores_of(run, candidate).subject for candidate in _candidates(run)))
    roles = ("likelihood",) if run.recipe.gate_metric == "pair_accuracy" else ("scores", "speed")
    ours = [step for step in run.record.done if step.role in roles and step != StepId(TUNED, "speed", step.variant)]
    return [step for step in ours if step.subject in subjects or step.subject.kind == "version"]


def add_incumbent_steps(run: Run, log: Log | None = None) -> bool:
    """Add the steps that must be done before the gate can decide, and say whether there are any."""
    log, candidates = log or registry.read_log(run.store, run.record.name), _candidates(run)
    failed, count = {step.id for step in run.record.steps if step.status == "failed"}, len(run.steps)
    for incumbent in _incumbents(run, log).values():
        if any(incumbent.digest != candidate.digest for candidate in candidates):
            ways = ({step.id: step for step in way} for way in _ways_to_score(run, incumbent))
            run.steps |= next((way for way in ways if failed.isdisjoint(way)), {})
    return len(run.steps) > count


def decide(run: Run) -> None:
    """Judge the run and promote it if it passes. If another run promotes first, the gate stays due for it too."""
    gate, start = run.recipe.gate, time.monotonic()
    assert gate is not None
    log = registry.read_log(run.store, run.record.name)
    if add_incumbent_steps(run, log) or run.errors:
        return
    candidate, findings = _judged(run, gate, log)
    is_current = log.aliases.get(gate.promote or "", 0) == log.number_of(candidate)
    # Another engine of the same weights would undo a rollback just as well.
    rollbacks = (rollback_of(run.store, log, each, run.record) for each in _candidates(run))
    if not is_current and (rollback := next(filter(None, rollbacks), None)):
        text = (
            f"This is version {rollback.replaced}, which {rollback.who} rolled back on {rollback.when[:10]}, so it is "
            "never promoted automatically. Change the data or the recipe, or use `tunelathe promote`."
        )
        findings.insert(0, Finding(rule="rolled_back", passed=False, text=text))
    if clash := name_clash(run.store, log, run.record, gate.promote):  # another recipe promoted while this one ran
        findings.insert(0, Finding(rule="name", passed=False, text=clash))
    taught = run.record.metrics(TOKENIZE).get("model_labelled", {})
    if taught.get("eval_rows"):
        text = "Held-out answers are a teacher's, so these scores are agreement with it."
        if lost := taught.get("eval_rows_lost"):
            text += f" They leave out {lost:,} rows to which it gave no usable answer."
        findings.append(Finding(rule="model_labelled", passed=True, text=text))
    passed, change = all(finding.passed for finding in findings), None
    if passed and gate.promote:
        why = " ".join(["Passed the gate.", *(finding.outline or finding.text for finding in findings)])
        change = log.promotion(candidate, gate.promote, why)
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


def _candidates(run: Run) -> list[Version]:
    """What the gate may promote."""
    engines = [version for version in versions_of(run.record).values() if version.engine]
    return engines if engines and run.recipe.promotes_fastest else [version_of(run.record, None)]


def _judged(run: Run, gate: Gate, log: Log) -> tuple[Version, list[Finding]]:
    candidates = {candidate.title: candidate for candidate in _candidates(run)}
    if run.recipe.promotes_fastest and gate.max_quantization_loss is None:
        gate = gate.model_copy(update={"max_quantization_loss": USUAL_QUANTIZATION_LOSS})
    times = {engine["name"]: replay_ms(engine) for engine in summarize(run.record, "")["engines"]}
    kinds = [_kind(incumbent) for incumbent in _incumbents(run, log).values()][:1]
    contenders = [
        Contender(
            name,
            times.get(name),
            _limits(run, gate, each) + _against_incumbents(run, gate, log, each),
            _kind(each) in kinds,
        )
        for name, each in candidates.items()
    ]
    if not run.recipe.promotes_fastest:
        return candidates[contenders[0].name], contenders[0].findings
    chosen, finding = choose_fastest(contenders)
    return candidates[chosen.name], [*chosen.findings, finding]


def _kind(version: Version) -> list[str | None]:
    return [(version.engine or {}).get(key) for key in ("backend", "quantization")]


def _limits(run: Run, gate: Gate, candidate: Version) -> list[Finding]:
    summary, metric = summarize(run.record, ""), run.recipe.gate_metric
    loads = [load for engine in summary["engines"] if engine["name"] == candidate.title for load in engine["speed"]]
    load = next((each for each in loads if gate.concurrency in (None, each["concurrency"])), None)
    score, tuned = ((quality or {}).get(metric) for quality in (candidate.quality, summary["tuned"]["quality"]))
    return limits(gate, metric, score, tuned, load)


def _against_incumbents(run: Run, gate: Gate, log: Log, candidate: Version) -> list[Finding]:
    metric, findings, done, own = run.recipe.gate_metric, [], run.record.done, _scores_of(run, candidate)
    for alias, incumbent in _incumbents(run, log).items():
        title = f"{alias} (version {incumbent.number})"
        if incumbent.digest == candidate.digest:
            findings.append(Finding(rule="no_regression", passed=True, text=f"This is the same as {title}."))
            continue
        scored = next((done[way[-1].id] for way in _ways_to_score(run, incumbent) if way[-1].id in done), None)
        sides = [predictions_of(run.store, step) for step in (done.get(own), scored)]
        finding, *further = comparisons(metric, gate.margin, title, *sides)
        if scored is None:
            finding.text += " It could not be scored. To replace it anyway, use `tunelathe promote`."
        elif incumbent.engine and scored.variant == "weights":
            finding.text += " Its engine no longer loads, so it was scored by its merged weights."
        finding.figures |= {"alias": alias, "version": incumbent.number, "steps": [own.name, scored and scored.name]}
        findings += [finding, *further]
        if gate.max_label_drop is not None:
            findings.append(label_drop(gate.max_label_drop, title, *sides))
        ours, theirs = _share_left_out(run.record), _share_left_out(made_by(run.store, incumbent))
        if ours and theirs is not None and (lost := rows_left_out(gate.margin, title, ours, theirs)):
            findings.append(lost)
        elif ours:
            finding.text += f" {ours:.1%} of the held-out rows were left out when tokenizing."
    skipped = Finding(rule="no_regression", passed=True, text="No version is in production, so none was compared.")
    return findings or [skipped]


def _share_left_out(record: RunRecord | None) -> float | None:
    figures = record.metrics(TOKENIZE) if record else {}
    lost = figures.get("eval_rows_left_out")
    return lost and lost / (lost + figures["eval_rows"])


def _scores_of(run: Run, candidate: Version) -> StepId:
    subject = Subject("engine", candidate.title) if candidate.engine else TUNED
    return StepId(subject, "likelihood" if run.recipe.gate_metric == "pair_accuracy" else "scores")


def _subject(version: Version) -> Subject:
    return Subject("version", str(version.number))


def _incumbents(run: Run, log: Log) -> dict[str, Version]:
    """The versions to compare with, by alias: production, and whatever the run would replace."""
    assert run.recipe.gate is not None
    aliases = dict.fromkeys([run.recipe.gate.promote or PRODUCTION, PRODUCTION])
    return {alias: log.versions[log.aliases[alias]] for alias in aliases if alias in log.aliases}


def _ways_to_score(run: Run, version: Version) -> Iterator[list[Step]]:
    """Steps that can score a released version, best first: by its engine, then by its merged weights."""
    folders, rows = version.folders, {"eval": EVAL_ROWS}
    retokenize = folders["tokenizer"] != run.record.digest(TOKENIZER)

    def step(role: Role, part: str, work: Work, where: Place) -> Step:
        given = {"tokenizer": folders["tokenizer"], part: folders["model" if part == "weights" else part]}
        return Step(StepId(_subject(version), role, part), work, rows, where, given=given, optional=True)

    if run.recipe.train.objective == "rm":
        if "model" in folders and not retokenize:  # pairs are stored only as token ids
            yield [step("likelihood", "weights", Likelihood(objective="rm"), run.pins.scoring)]
        return
    merged = Generate(engine=None, max_new_tokens=run.recipe.benchmark.max_new_tokens, retokenize=retokenize)
    built = Generate.model_validate(merged.model_dump() | version.model_dump(include={"engine", "toolchain"}))
    if built.engine and (where := _place(run, built.engine)):
        yield scoring_steps(step("replies", "engine", built, where), run.recipe, run.pins)
    if "model" in folders:
        yield scoring_steps(step("replies", "weights", merged, run.pins.scoring), run.recipe, run.pins)


def _place(run: Run, engine: AnyEngine) -> Place | None:
    for placed in run.pins.engines:
        if placed.engine.needed_labels == engine.needed_labels and placed.engine.backend == engine.backend:
            return placed.benchmark
    try:
        return place(run.site, engine.needed_labels, engine.title)
    except InputError:
        return None
