"""Applies the rules to what a run built, and promotes it if the registry is still as it was when it was judged."""

import time

from tunelathe.gate.evidence import Candidate, Evidence
from tunelathe.gate.fastest import Contender, choose_fastest
from tunelathe.gate.regression import becomes_reference
from tunelathe.gate.rules import CANDIDATE_RULES, RUN_RULES, GateRule
from tunelathe.pipeline.records import Promotion, gate_step
from tunelathe.pipeline.run import Run
from tunelathe.pipeline.verdict import Finding, Verdict
from tunelathe.store.leases import apart_from_gc
from tunelathe.store.registry import append, read_log
from tunelathe.store.version import Version
from tunelathe.work.base import is_reached
from tunelathe.work.step import BASE, BASELINE, TEACHER, TUNED, StepId


def is_due(run: Run) -> bool:
    """Whether the gate has yet to decide. A run in which anything failed promotes nothing."""
    return bool(run.recipe.gate) and is_reached("gate", run.record.until) and not run.errors and run.record.gate is None


def evidence_of(run: Run) -> Evidence:
    return Evidence(run, read_log(run.store, run.record.name))


def steps_read(evidence: Evidence) -> list[StepId]:
    """The steps whose figures the gate reads."""
    result = evidence.result
    subjects = [result.subject_of(candidate.result) for candidate in evidence.candidates]
    steps = [StepId(subject, result.kind.judged_role) for subject in dict.fromkeys([TUNED, *subjects])]
    steps += [StepId(subject, "speed") for subject in subjects if subject != TUNED]
    steps += [StepId(subject, "certify") for subject in subjects]
    steps += [BASELINE, StepId(BASE, result.kind.judged_role), StepId(TEACHER, result.kind.judged_role)]
    versions = filter(None, [*evidence.incumbents, evidence.reference])
    return list(dict.fromkeys(steps + [version.step.id for version in versions if version.step]))


def add_incumbent_steps(evidence: Evidence) -> bool:
    """Add the steps that must be done before the gate can decide, and say whether there are any."""
    run = evidence.run
    failed = {step.id for step in run.record.steps if step.status == "failed"}
    before = len(run.steps)
    for candidate in evidence.candidates:
        for incumbent in filter(None, [*evidence.rivals_of(candidate), evidence.reference_for(candidate)]):
            ways = ({step.id: step for step in way} for way in evidence.ways_to_score(incumbent.version))
            run.steps |= next((way for way in ways if failed.isdisjoint(way)), {})
    return len(run.steps) > before


def decide(run: Run) -> None:
    """Judge the run and promote it if it passes. If another run promotes first, the gate stays due."""
    start = time.monotonic()
    evidence = evidence_of(run)
    if add_incumbent_steps(evidence) or run.errors:
        return
    candidate, findings = _judged(evidence)
    log, alias = evidence.log, evidence.gate.promote
    reasons = [finding.text for finding in findings if not finding.passed]
    why = " ".join(["Passed the gate.", *(finding.sendable().text for finding in findings)])
    change = log.promotion(candidate.version, alias, why) if alias and not reasons else None
    verdict = Verdict(
        passed=not reasons,
        reasons=reasons,
        promoted=change is not None,
        engine=candidate.version.title,
        metric=evidence.metric,
        alias=alias,
        version=change.version if change else log.number_of(candidate.version),
        rules=findings,
    )
    if change:
        change.reference = _reference_after(candidate, evidence)
        run.require_wanted()
        run.record.promotion = Promotion(change=change.id, gate=verdict)
        run.save()
        with apart_from_gc(run.store):
            if not append(run.store, log, change):
                return
    run.record.gate = verdict
    run.record.promotion = None
    run.add(gate_step(verdict, time.monotonic() - start))


def _reference_after(candidate: Candidate, evidence: Evidence) -> int | None:
    """The number of the version that stays the reference once the candidate is promoted, if one does."""
    reference = evidence.reference
    if reference is None or becomes_reference(evidence.pairs(candidate, reference), evidence.metric):
        return None
    return reference.version.number


def _judged(evidence: Evidence) -> tuple[Candidate, list[Finding]]:
    """The candidate that is chosen, and its findings. Those that fail the whole run come first."""
    if evidence.chooses_fastest:
        candidate, findings = _fastest(evidence)
    else:
        (candidate,) = evidence.candidates
        findings = _applied(CANDIDATE_RULES, candidate, evidence)
    of_run = _applied(RUN_RULES, candidate, evidence)
    failed = [finding for finding in of_run if not finding.passed]
    return candidate, [*failed, *findings, *(finding for finding in of_run if finding.passed)]


def _fastest(evidence: Evidence) -> tuple[Candidate, list[Finding]]:
    replaced = [_engine_type(incumbent.version) for incumbent in evidence.incumbents[:1]]
    contenders = [
        Contender(
            candidate.result.name,
            candidate.result.request_ms,
            _applied(CANDIDATE_RULES, candidate, evidence),
            is_like_production=_engine_type(candidate.version) in replaced,
        )
        for candidate in evidence.candidates
    ]
    chosen, finding = choose_fastest(contenders)
    return evidence.candidates[contenders.index(chosen)], [*chosen.findings, finding]


def _applied(rules: list[GateRule], candidate: Candidate, evidence: Evidence) -> list[Finding]:
    return [finding for rule in rules for finding in rule(candidate, evidence) if finding]


def _engine_type(version: Version) -> tuple[str, str] | None:
    engine = version.engine_settings
    return (engine.backend, engine.quantization) if engine else None
