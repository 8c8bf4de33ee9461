"""The gate's rules. Each says what it compared, what it found, and what to do if it fails.

To add one, write a function like those below, and list it at the end of this file.
"""

import statistics
from collections.abc import Callable, Iterable, Iterator

from tunelathe.gate import lost_labels, usefulness
from tunelathe.gate.comparison import Comparison
from tunelathe.gate.evidence import Candidate, Evidence, Incumbent, Scored
from tunelathe.gate.limits import deferral_findings, endless_finding, limits, running_on
from tunelathe.gate.regression import regression_findings
from tunelathe.metrics.prediction import distinct_pairs
from tunelathe.pipeline.learning import divergence
from tunelathe.pipeline.names import name_clash
from tunelathe.pipeline.records import trained_rows
from tunelathe.pipeline.verdict import Finding, FindingFigures
from tunelathe.recipe.gate import USUAL_LABEL_DROP
from tunelathe.registry.learned import maker_of
from tunelathe.registry.rollbacks import NEAR_ROWS, Rollbacks
from tunelathe.work.step import BASE, BASELINE, TEACHER, TUNED

GateRule = Callable[[Candidate, Evidence], Iterable[Finding | None]]
"""It yields None, or nothing, where it does not apply."""
_STARTED_FROM = "the model that this run started from"


def within_limits(candidate: Candidate, evidence: Evidence) -> Iterable[Finding]:
    """The candidate's score and speed keep to the recipe's numbers."""
    gate, metric = evidence.gate, evidence.metric
    load = next((each for each in candidate.result.speed if gate.concurrency in (None, each.concurrency)), None)
    return limits(gate, metric, candidate.result.score(metric), evidence.result.tuned.score(metric), load)


def defers_within_limits(candidate: Candidate, evidence: Evidence) -> Iterable[Finding]:
    """The candidate answers enough of the held-out rows, and keeps its error budget on them."""
    return deferral_findings(evidence.gate, candidate.result.defer)


def no_regression(candidate: Candidate, evidence: Evidence) -> Iterator[Finding]:
    """The candidate is within the margin of each incumbent, on rows that neither was trained on."""
    if not evidence.incumbents:
        yield Finding(rule="no_regression", passed=True, text="No version is in production, so this is the first.")
    gate = evidence.gate
    for incumbent in evidence.incumbents:
        if incumbent not in evidence.rivals_of(candidate):
            yield Finding(rule="no_regression", passed=True, text=f"This is the same as {incumbent.title}.")
            continue
        pairs = evidence.pairs(candidate, incumbent)
        findings = regression_findings(pairs, evidence.metric, incumbent.title, gate.margin, strict=gate.strict)
        first = findings[0]
        if incumbent.step is None:
            first.undecided = False
            first.text += " It could not be scored."
        elif not pairs and candidate.predictions:
            first.text = _all_trained_on(f"{incumbent.title}, or by {_STARTED_FROM}")
        else:
            first.text += _caveats(candidate, incumbent, evidence, len(pairs))
        if not findings[-1].passed:
            findings[-1].text += _what_next(incumbent, evidence, can_compare=bool(pairs))
        first.figures.alias = incumbent.alias
        first.figures.version = incumbent.version.number
        first.figures.steps = [each.step.name if each.step else None for each in (candidate, incumbent)]
        yield from findings


def no_slow_decline(candidate: Candidate, evidence: Evidence) -> Iterator[Finding]:
    """The candidate is within the margin of the reference too, or losses that each pass could add up for ever."""
    reference = evidence.reference_for(candidate)
    pairs = evidence.pairs(candidate, reference) if reference else []
    if not (reference and Comparison.of(pairs, evidence.metric)):
        return
    for finding in regression_findings(pairs, evidence.metric, reference.title, evidence.gate.margin):
        finding.rule = "reference"
        finding.figures.version = reference.version.number
        if not finding.passed:
            finding.text += " That version is compared too, so that small losses cannot add up."
            finding.text += _what_next(reference, evidence, can_compare=True)
        yield finding


def beats_the_obvious(candidate: Candidate, evidence: Evidence) -> Iterator[Finding | None]:
    """A first version beats the base model, and the commonest answer."""
    if evidence.incumbents:
        return
    if candidate.predictions and not evidence.pairs(candidate, candidate):
        yield Finding(rule="guess", passed=False, undecided=True, text=_all_trained_on(_STARTED_FROM))
    pairs = evidence.pairs(candidate, evidence.scored(BASE))
    yield usefulness.base_finding(pairs, evidence.metric, has_labels=evidence.has_labels, strict=evidence.gate.strict)
    yield _against_a_guess(candidate, evidence, needs_proof=True)


def still_beats_a_guess(candidate: Candidate, evidence: Evidence) -> Iterator[Finding]:
    """A retrain beats the commonest answer too. Keeping up with production means nothing where answers are ruined.

    Where production does not beat it either, the retrain needs the proof that a first version does.
    """
    if not evidence.incumbents or evidence.is_released(candidate):
        return
    theirs = _against_a_guess(evidence.incumbents[-1], evidence, needs_proof=False)
    ours = _against_a_guess(candidate, evidence, needs_proof=not (theirs and theirs.passed))
    if ours and not ours.passed:
        if theirs and not theirs.passed:
            ours.text += f" But first check today's answers, since {evidence.incumbents[-1].title} does not beat it."
        yield ours


def keeps_up_with_the_baseline(candidate: Candidate, evidence: Evidence) -> Iterator[Finding | None]:
    """Where the answers are labels, the candidate does not lose to TF-IDF."""
    baseline = evidence.result.baseline
    if baseline and not evidence.is_released(candidate):
        against = [Comparison.of(evidence.pairs(candidate, each), evidence.metric) for each in evidence.incumbents]
        beats_production = bool(against and against[-1] and against[-1].is_ahead)
        pairs = evidence.pairs(candidate, Scored(evidence.run, evidence.run.record.done[BASELINE]))
        yield usefulness.baseline_finding(pairs, evidence.metric, baseline.name, beats_production=beats_production)


def keeps_up_with_its_teacher(candidate: Candidate, evidence: Evidence) -> Iterator[Finding | None]:
    """A student is not far below its teacher, where there are true answers to score both by."""
    teacher = next(iter(evidence.run.pins.teachers.values()), None)
    if teacher and not evidence.is_released(candidate):
        model = teacher.respondent.model
        its_run = maker_of(evidence.run.store, model.registered if model else None)
        pairs = evidence.pairs(candidate, evidence.scored(TEACHER), its_run)
        yield usefulness.teacher_finding(pairs, evidence.metric, evidence.gate.max_teacher_gap)


def keeps_the_tuned_score(candidate: Candidate, evidence: Evidence) -> Iterator[Finding | None]:
    """An engine scores as its tuned model does. A gate.max_quantization_loss in the recipe takes this rule's place."""
    if candidate.version.engine and evidence.written_gate.max_quantization_loss is None:
        pairs = evidence.pairs(candidate, evidence.scored(TUNED))
        yield usefulness.engine_finding(pairs, evidence.metric, evidence.gate.margin)


def replies_end(candidate: Candidate, evidence: Evidence) -> Iterator[Finding | None]:
    """The candidate's replies stop by themselves, or at least as often as an incumbent's."""
    has_own_limit = evidence.run.recipe.benchmark.max_new_tokens is not None
    models = (candidate, *evidence.incumbents)
    ours, *theirs = (running_on(each.predictions, has_own_limit=has_own_limit) for each in models)
    if not evidence.is_released(candidate):
        yield endless_finding(ours, min(map(statistics.fmean, filter(None, theirs)), default=0))


def no_lost_label(candidate: Candidate, evidence: Evidence) -> Iterator[Finding | None]:
    """No label or JSON field falls by more than gate.max_label_drop, beyond chance, and no label goes untaught."""
    limit = USUAL_LABEL_DROP if evidence.gate.max_label_drop is None else evidence.gate.max_label_drop
    if limit == 1:
        return
    if not evidence.incumbents:
        yield lost_labels.untaught_finding(evidence.labels, candidate.predictions)
    for incumbent in evidence.rivals_of(candidate):
        theirs = trained_rows(evidence.run.store, incumbent.record).labels() if incumbent.record else {}
        dropped = [] if evidence.is_outdated(incumbent) else lost_labels.dropped_labels(evidence.labels, theirs)
        pairs = evidence.pairs(candidate, incumbent)
        yield lost_labels.fall_finding(pairs, incumbent.title, limit, has_labels=evidence.has_labels, dropped=dropped)
        yield lost_labels.dropped_finding(dropped, incumbent.title)


def no_rows_left_out(candidate: Candidate, evidence: Evidence) -> Iterator[Finding]:
    """The run does not pass by dropping held-out rows that it is worse on, as a lower data.max_length does."""
    ours = evidence.run.record.share_left_out
    for incumbent in evidence.rivals_of(candidate):
        theirs = incumbent.record.share_left_out if incumbent.record else None
        if ours and theirs is not None and ours - theirs > evidence.gate.margin:
            text = (
                f"{ours:.1%} of the held-out rows were left out when tokenizing, against {theirs:.1%} for "
                f"{incumbent.title}, and a loss on those would go unseen. `tunelathe data` lists them: "
                "raise data.max_length, or remove them."
            )
            yield Finding(
                rule="rows_left_out", passed=False, text=text, figures=FindingFigures(value=ours, rival=theirs)
            )


def has_own_name(candidate: Candidate, evidence: Evidence) -> Iterator[Finding]:
    """No other recipe without a name has promoted while this one ran."""
    if clash := name_clash(evidence.run.store, evidence.log, evidence.run.record, evidence.gate.promote):
        yield Finding(rule="name", passed=False, text=clash)


def not_diverged(candidate: Candidate, evidence: Evidence) -> Iterator[Finding]:
    """The training's loss did not rise."""
    diverged = divergence(evidence.result.training, evidence.run.recipe.train.peak_learning_rate)
    if diverged and not evidence.is_released(candidate):
        yield Finding(rule="diverged", passed=False, text=diverged)


def not_rolled_back(candidate: Candidate, evidence: Evidence) -> Iterator[Finding]:
    """Promoting undoes no rollback. Another engine of the same weights would undo one just as well."""
    if evidence.is_released(candidate):
        return
    rollbacks = Rollbacks(evidence.run.store, evidence.log, evidence.run.record)
    if rollback := next(filter(None, (rollbacks.undone_by(each.version) for each in evidence.candidates)), None):
        text = (
            f"This is made from the same or nearly the same data and settings as version {rollback.replaced}, which "
            f"{rollback.who} rolled back on {rollback.when[:10]}, so it is never promoted automatically. Change the "
            f"recipe, or more than {NEAR_ROWS:.0%} of the rows, or use `tunelathe promote`."
        )
        yield Finding(rule="rolled_back", passed=False, text=text)


def nothing_forgotten(candidate: Candidate, evidence: Evidence) -> Iterator[Finding]:
    """The run is no retry of one that learned rows which were erased meanwhile."""
    if evidence.run.record.learned_forgotten_rows:
        yield Finding(rule="forgotten", passed=False, text="It learned rows that were forgotten. Start a new run.")


def names_agreement(candidate: Candidate, evidence: Evidence) -> Iterator[Finding]:
    """The verdict says when its scores are only agreement with a teacher."""
    taught = evidence.result.model_labelled
    if taught and taught.eval_rows:
        text = "Held-out answers are a teacher's, so these scores are agreement with it."
        if taught.eval_rows_lost:
            text += f" They leave out {taught.eval_rows_lost:,} rows to which it gave no usable answer."
        yield Finding(rule="model_labelled", passed=True, text=text)


def _against_a_guess(model: Scored, evidence: Evidence, *, needs_proof: bool) -> Finding | None:
    rows = [row for row, _ in evidence.pairs(model, model)]
    return usefulness.guess_finding(rows, evidence.metric, has_labels=evidence.has_labels, needs_proof=needs_proof)


def _all_trained_on(by: str) -> str:
    return f"Every held-out row was trained on by {by}, so no fair comparison is left. Add new rows to data.eval."


def _caveats(candidate: Candidate, incumbent: Incumbent, evidence: Evidence, compared: int) -> str:
    """What a comparison with an incumbent left out, or had to do in another way."""
    different = len(distinct_pairs(candidate.predictions, incumbent.predictions))
    caveats = []
    if learned := different - compared:
        caveats.append(f" {learned:,} rows that one of them was trained on were not counted.")
    if repeats := len(candidate.predictions) - different:
        caveats.append(f" {repeats:,} rows that repeat another were not counted.")
    if incumbent.version.engine and incumbent.step and incumbent.step.variant == "weights":
        caveats.append(" Its engine no longer loads, so it was scored by its merged weights.")
    if share := evidence.run.record.share_left_out:
        caveats.append(f" {share:.1%} of the held-out rows were left out when tokenizing.")
    return "".join(caveats)


def _what_next(incumbent: Incumbent, evidence: Evidence, *, can_compare: bool) -> str:
    run = evidence.run.id
    version = f"{evidence.log.name}@{incumbent.alias or incumbent.version.number}"
    look = f" `tunelathe compare {version} {run}` shows what changed."
    can_look = can_compare and not evidence.result.kind.refusal
    return f"{look if can_look else ''} To promote it anyway, use `tunelathe promote {run}`."


CANDIDATE_RULES: list[GateRule] = [
    within_limits,
    defers_within_limits,
    no_regression,
    no_slow_decline,
    beats_the_obvious,
    still_beats_a_guess,
    keeps_up_with_the_baseline,
    keeps_up_with_its_teacher,
    keeps_the_tuned_score,
    replies_end,
    no_lost_label,
    no_rows_left_out,
]
"""Each candidate is judged by these, and the fastest that passes them is chosen."""
RUN_RULES: list[GateRule] = [has_own_name, not_diverged, not_rolled_back, nothing_forgotten, names_agreement]
"""No other choice of engine could pass these, so only the chosen one is judged by them."""
