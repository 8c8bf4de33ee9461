"""The gate's rules. Each says what it found, and a figure that is missing fails its rule.

To add one, write a function like those below, and list it at the end of this file.
"""

from collections.abc import Callable, Iterable, Iterator

from tunelathe.gate.comparing import comparisons, label_drop
from tunelathe.gate.evidence import Candidate, Evidence
from tunelathe.gate.limits import limits
from tunelathe.pipeline.names import name_clash
from tunelathe.pipeline.verdict import Finding, FindingFigures
from tunelathe.registry.versions import rollback_of

GateRule = Callable[[Candidate, Evidence], Iterable[Finding]]


def within_limits(candidate: Candidate, evidence: Evidence) -> Iterable[Finding]:
    """The candidate's score and speed keep to the recipe's numbers."""
    gate, metric = evidence.gate, evidence.metric
    load = next((each for each in candidate.result.speed if gate.concurrency in (None, each.concurrency)), None)
    return limits(gate, metric, candidate.result.score(metric), evidence.result.tuned.score(metric), load)


def no_regression(candidate: Candidate, evidence: Evidence) -> Iterator[Finding]:
    """The candidate is within the margin of each incumbent, on the same rows."""
    if not evidence.incumbents:
        yield Finding(rule="no_regression", passed=True, text="No version is in production, so none was compared.")
    for incumbent in evidence.incumbents:
        if incumbent not in evidence.rivals_of(candidate):
            yield Finding(rule="no_regression", passed=True, text=f"This is the same as {incumbent.title}.")
            continue
        margin = evidence.gate.margin
        findings = comparisons(evidence.metric, margin, incumbent.title, candidate.predictions, incumbent.predictions)
        first = findings[0]
        if incumbent.step is None:
            first.text += " It could not be scored. To replace it anyway, use `tunelathe promote`."
        elif incumbent.version.engine and incumbent.step.variant == "weights":
            first.text += " Its engine no longer loads, so it was scored by its merged weights."
        if share := evidence.run.record.share_left_out:
            first.text += f" {share:.1%} of the held-out rows were left out when tokenizing."
        first.figures.alias = incumbent.alias
        first.figures.version = incumbent.version.number
        first.figures.steps = [each.step.name if each.step else None for each in (candidate, incumbent)]
        yield from findings


def no_lost_label(candidate: Candidate, evidence: Evidence) -> Iterator[Finding]:
    """No label's recall falls by more than gate.max_label_drop."""
    if (limit := evidence.gate.max_label_drop) is not None:
        for incumbent in evidence.rivals_of(candidate):
            yield label_drop(limit, incumbent.title, candidate.predictions, incumbent.predictions)


def no_rows_left_out(candidate: Candidate, evidence: Evidence) -> Iterator[Finding]:
    """The run does not pass by dropping held-out rows that it is worse on, as a lower data.max_length does."""
    ours = evidence.run.record.share_left_out
    for incumbent in evidence.rivals_of(candidate):
        theirs = incumbent.share_left_out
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


def not_rolled_back(candidate: Candidate, evidence: Evidence) -> Iterator[Finding]:
    """Promoting undoes no rollback. Another engine of the same weights would undo one just as well."""
    run, log = evidence.run, evidence.log
    if log.aliases.get(evidence.gate.promote or "", 0) == log.number_of(candidate.version):
        return
    rollbacks = (rollback_of(run.store, log, each.version, run.record) for each in evidence.candidates)
    if rollback := next(filter(None, rollbacks), None):
        text = (
            f"This is version {rollback.replaced}, which {rollback.who} rolled back on {rollback.when[:10]}, so it is "
            "never promoted automatically. Change the data or the recipe, or use `tunelathe promote`."
        )
        yield Finding(rule="rolled_back", passed=False, text=text)


def names_agreement(candidate: Candidate, evidence: Evidence) -> Iterator[Finding]:
    """The verdict says when its scores are only agreement with a teacher."""
    taught = evidence.result.model_labelled
    if taught and taught.eval_rows:
        text = "Held-out answers are a teacher's, so these scores are agreement with it."
        if taught.eval_rows_lost:
            text += f" They leave out {taught.eval_rows_lost:,} rows to which it gave no usable answer."
        yield Finding(rule="model_labelled", passed=True, text=text)


CANDIDATE_RULES: list[GateRule] = [within_limits, no_regression, no_lost_label, no_rows_left_out]
"""Each candidate is judged by these, and the fastest that passes them is chosen."""
RUN_RULES: list[GateRule] = [has_own_name, not_rolled_back, names_agreement]
"""No other choice of engine could pass these, so only the chosen one is judged by them."""
