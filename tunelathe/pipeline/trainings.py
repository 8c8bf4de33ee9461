"""The steps that train: once for a plain recipe, and for each candidate of a search, with the choice among them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tunelathe.data.widening import WIDENING
from tunelathe.files import canonical_json, sha256
from tunelathe.model_kinds import kind_of
from tunelathe.pipeline.pins import Candidate, Pins
from tunelathe.pipeline.teachers import taught_rows
from tunelathe.recipe.benchmark import metric_name
from tunelathe.recipe.model import Recipe
from tunelathe.recipe.search import MODEL, marked, trial_name
from tunelathe.recipe.train import Train
from tunelathe.work.kinds import JUDGES_INPUT, Finetune, Reinforce, Rewards, Select, Split, Tokenize, Validate
from tunelathe.work.step import (
    CHOICE,
    DATA_FILES,
    FETCH_BASE,
    FIRST_CHOICE,
    SPLIT,
    SPLIT_ROWS,
    TOKENIZE,
    Output,
    Step,
    StepId,
    Subject,
)

Chosen = Mapping[StepId, str]
"""The candidate that each choice so far has fallen on. Until one is made, the first is presumed."""


def as_chosen(recipe: Recipe, pins: Pins, chosen: Chosen) -> tuple[Recipe, Pins]:
    """The recipe and the pins of the training that is shipped."""
    if not pins.candidates:
        return recipe.model_copy(update={"train": recipe.train.resolved(pins.width)}), pins
    winner = next((each for each in pins.candidates if each.name == chosen.get(CHOICE)), pins.candidates[0])
    return winner.applied(recipe, pins)


def tried_candidates(pins: Pins, chosen: Chosen) -> list[Candidate]:
    """Those of the first round, and then those that follow its winner."""
    first = [each for each in pins.candidates if each.follows is None]
    return first + [each for each in pins.candidates if each.follows == chosen.get(FIRST_CHOICE, first[0].name)]


def training_steps(
    recipe: Recipe, pins: Pins, subject: Subject, base: StepId, tokens: StepId, checked: list[str]
) -> list[Step]:
    """The steps from a base model and the data's files to an adapter. `checked` are metrics to try on the answers."""
    train = recipe.train
    is_search = bool(pins.candidates)
    validates = is_search or train.chooses
    split = Split(data=recipe.data, objective=train.rows_objective, validation=is_search or bool(recipe.defer))
    tokenize = Tokenize(
        data=recipe.data,
        objective=train.objective,
        chat_template=recipe.model.chat_template,
        added_tokens=train.added_tokens,
        metrics=checked,
        limits_label_drop=bool(checked) and recipe.limits_label_drop,
        validation=validates or bool(recipe.defer),
        reply_limit=recipe.reply_limit if recipe.rewards else None,
        calibration_rows=recipe.defer.rows_to_split_off if recipe.defer else 0,
    )
    rows = {"rows": SPLIT_ROWS, "tokenizer": Output(base, "tokenizer")}
    reads = {"weights": Output(base, "weights")} | {name: Output(tokens, name) for name in ("tokenizer", "train")}
    reads |= {"eval": Output(tokens, "validation" if validates else "eval")} if train.evaluates else {}
    reads |= {} if train.epochs else {"labels": Output(tokens, "labels")}
    finetune = Finetune(train=train, refits=kind_of(train.objective).refits and not is_search)
    training = Step(StepId(subject, "adapter"), finetune, reads, pins.finetune, {"report": Output(tokens, "report")})
    widening = {WIDENING: pins.widening} if pins.widening else {}
    return [
        Step(base, pins.model, given={"model": pins.model.stored} if pins.model.stored else {}),
        Step(SPLIT, split, {"files": DATA_FILES} | taught_rows(pins.teachers), given=widening),
        Step(tokens, tokenize, rows),
        _with_rewards(training, train, pins) if recipe.rewards else training,
    ]


def _with_rewards(training: Step, train: Train, pins: Pins) -> Step:
    """The training step, with all that its rewards need."""
    names = list(map(metric_name, train.rewards))  # a file's folder differs between machines
    scoring = pins.metrics.only(*names)
    judging = scoring.grading(training.id, {})
    rewards = Rewards(quality=scoring.quality, judge=judging and judging.work)
    work = Reinforce(train=train.model_copy(update={"rewards": names}), rewards=rewards)
    reads = dict(training.reads)
    if held_out := reads.get("eval"):
        name = "validation_columns" if held_out.name == "validation" else "columns"
        reads["eval_columns"] = Output(held_out.step, name)
    if judging is None:
        return replace(training, work=work, reads=reads)
    reads |= {JUDGES_INPUT + name: output for name, output in judging.reads.items()}
    given = {JUDGES_INPUT + name: digest for name, digest in judging.given.items()}
    return replace(training, work=work, reads=reads, given=given)


def search_steps(recipe: Recipe, pins: Pins, chosen: Chosen, checked: list[str]) -> Iterator[Step]:
    """Nothing here reads the held-out rows, so those that the gate judges take no part in a choice."""
    made: set[StepId] = set()
    evidence: dict[str, dict[str, Output]] = {}
    metric = None if recipe.train.objective == "pt" else kind_of(recipe.train.objective).gate_metric(recipe)
    for candidate in tried_candidates(pins, chosen):
        if candidate.follows and FIRST_CHOICE not in made:
            made.add(FIRST_CHOICE)
            yield _choice(FIRST_CHOICE, metric, evidence)
        subject, (base, tokens) = Subject("candidate", candidate.name), _shared_steps(candidate, pins.candidates)
        *shared, training = training_steps(*candidate.applied(recipe, pins), subject, base, tokens, checked)
        yield from (step for step in shared if step.id not in made)
        made |= {step.id for step in shared}
        steps = [replace(training, optional=True, after=frozenset([FIRST_CHOICE] if candidate.follows else []))]
        steps += _validation_steps(recipe, pins, steps[0], tokens)
        yield from steps
        evidence[candidate.name] = {"loss": Output(steps[1].id, "loss")}
        evidence[candidate.name] |= {"scores": Output(steps[-1].id, "predictions")} if metric else {}
    if evidence:
        yield _choice(CHOICE, metric, evidence)


def _shared_steps(candidate: Candidate, candidates: list[Candidate]) -> tuple[StepId, StepId]:
    """The steps of its base model and its tokens. They have a plain run's names if all candidates share them."""
    base, tokens = FETCH_BASE, TOKENIZE
    name = marked(trial_name({MODEL: candidate.model.model_dump()}), candidate.model.model_dump())
    if any(other.model != candidate.model for other in candidates):
        base, tokens = StepId(Subject("base", name), "weights"), StepId(Subject("data", name), "tokens")
    if any(other.train.added_tokens != candidate.train.added_tokens for other in candidates):
        tokens = StepId(Subject("data", name), "tokens", sha256(canonical_json(candidate.train.added_tokens))[:6])
    return base, tokens


def _validation_steps(recipe: Recipe, pins: Pins, training: Step, tokens: StepId) -> list[Step]:
    """Candidates reply freely. Under the constraint, a lucky guess would beat a lower loss in a short probe."""
    work = Validate(objective=recipe.train.objective, max_new_tokens=recipe.reply_limit)
    reads = {name: training.reads[name] for name in ("weights", "tokenizer")}
    reads |= {"adapter": Output(training.id, "adapter"), "eval": Output(tokens, "validation")}
    steps = [Step(replace(training.id, role="replies"), work, reads, pins.scoring, optional=True)]
    kind = kind_of(recipe.train.objective)
    if kind.writes_replies(recipe.train.objective):
        about_rows = {"columns": Output(tokens, "validation_columns"), "labels": Output(tokens, "labels")}
        steps = pins.metrics.only(kind.gate_metric(recipe)).steps(steps[0], about_rows)
    return [replace(step, in_stage="finetune") for step in steps]


def _choice(step: StepId, metric: str | None, evidence: dict[str, dict[str, Output]]) -> Step:
    reads = {f"{name}:{kind}": output for name, outputs in evidence.items() for kind, output in outputs.items()}
    return Step(step, Select(metric=metric, candidates=list(evidence)), reads)
