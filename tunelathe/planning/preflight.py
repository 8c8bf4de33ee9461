"""Everything that can be known to fail without weights. `plan` reports it, and `run` refuses to start on it."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunelathe.backends.protocol import backend_of
from tunelathe.data.fetch import gather
from tunelathe.data.limits import length_problems, longest_sequence, model_length_problems, vocabulary_problems
from tunelathe.data.origins import ORIGINS
from tunelathe.data.predictions import parse_rows
from tunelathe.data.replies import ReplyParser
from tunelathe.data.tokens import CASES, parse_cases
from tunelathe.errors import DamagedStoreError, Problems
from tunelathe.evaluation.self_check import UNREADABLE_CALLS, cut_off_notices, scoring_problems
from tunelathe.files import temporary_folder
from tunelathe.model_kinds import kind_of
from tunelathe.models.folder import TOKENIZER, has_weights, missing_parts
from tunelathe.models.portable import context_of, text_config
from tunelathe.models.skeleton.model import Skeleton
from tunelathe.models.skeleton.read import read_config, read_skeleton
from tunelathe.models.source import pinned_files
from tunelathe.models.text_model import engine_config
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.pipeline.certifying import CALIBRATION_TOKENS
from tunelathe.pipeline.graph import steps_of
from tunelathe.pipeline.names import name_problems
from tunelathe.pipeline.pins import Candidate, PinnedBases, Pins, PlacedEngine, pin
from tunelathe.pipeline.trainings import as_chosen
from tunelathe.planning.forecast import Forecast, choices_in, forecast, forecast_steps
from tunelathe.planning.held_out import held_out_problems, too_few_notices
from tunelathe.planning.preview import Sample, fetch_tokenizer, take_sample, widening_input
from tunelathe.privacy import handling_rows
from tunelathe.recipe.benchmark import FEWEST_OUTPUT_TOKENS, Benchmark
from tunelathe.recipe.defer import calibration_rows, too_few_rows
from tunelathe.recipe.model import Recipe
from tunelathe.site.access import Access
from tunelathe.site.model import Site
from tunelathe.store.forgotten import fingerprints_in
from tunelathe.store.store import Store
from tunelathe.work.base import Context, is_reached
from tunelathe.work.kinds import Fidelity, Likelihood, Tokenize
from tunelathe.work.step import CHOICE, FETCH_BASE, FINETUNE, MERGE, TOKENIZE, Step, StepId

if TYPE_CHECKING:
    from tunelathe.train.estimate import Footprint
_LEAST_CACHE_BYTES = 2  # for each number, as float16


def checked_pins(
    recipe: Recipe,
    site: Site,
    store: Store,
    access: Access,
    notices: list[str],
    until: str | None,
    will_train: Callable[[], object] = lambda: None,
    pinned: PinnedBases | None = None,
) -> Pins:
    """Pin a recipe and check it, or raise its problems. What a stored step has shown is not checked again.

    `will_train` is called before the slowest check, if the quick ones have passed, to start what the run will need.
    """
    problems = Problems()
    pins = pin(recipe, site, store, access, notices, problems, until, pinned)
    if not (pins.has_data and pins.has_model):
        problems.raise_any()
    checks = preflights(recipe, pins, store, problems, until)
    with problems.noted():
        store.storage.check_writable()
    if is_reached("gate", until):
        problems += name_problems(store, recipe)
    for preflight in checks:
        problems += missing_parts(preflight.files, preflight.recipe.model.source)
        if any(each.stored is None for each in preflight.steps.values()):
            preflight.check_rows()
            preflight.check_loads()
            if FINETUNE in preflight.steps and preflight.steps[FINETUNE].stored is None:
                if not problems:
                    will_train()
                preflight.check_training()
            else:
                preflight.check_headers()
        else:
            preflight.check_stored_held_out()
    problems.raise_any()
    notices[:0] = checks[0].gate_warnings
    notices += checks[0].warnings
    return pins


def preflights(
    recipe: Recipe, pins: Pins, store: Store | None, problems: Problems, until: str | None
) -> list["Preflight"]:
    """The checks of the run as it is forecast, and of each candidate that could fail them in another way."""
    steps = forecast(recipe, pins, store, until)
    chosen = choices_in(steps)
    found = [Preflight(*as_chosen(recipe, pins, chosen), store, problems, steps)]
    for candidate in () if CHOICE in chosen else pins.candidates:
        if not any(is_checked_alike(candidate, each.recipe) for each in found):
            winning = forecast_steps(steps_of(recipe, pins, until, {CHOICE: candidate.name}), store, recipe.name)
            found.append(Preflight(*candidate.applied(recipe, pins), store, problems, winning))
    return found


def is_checked_alike(candidate: Candidate, recipe: Recipe) -> bool:
    keys = {"method", "lora", "added_tokens", "batch_size"}
    ours, theirs = (each.train.model_dump(include=keys) for each in (candidate, recipe))
    return candidate.model == recipe.model and ours == theirs


def _loads_the_model(step: Step) -> bool:
    return isinstance(step.work, Likelihood | Fidelity)  # and generating with torch, which runs where the first does


@dataclass
class Preflight:
    """Runs the checks on one pinned recipe, and keeps what they learn of its rows and its model."""

    recipe: Recipe
    pins: Pins
    store: Store | None
    problems: Problems
    steps: dict[StepId, Forecast]
    notices: list[str] = field(default_factory=list)
    """For `plan` alone, since a run's steps give them again."""
    warnings: list[str] = field(default_factory=list)
    gate_warnings: list[str] = field(default_factory=list)
    """They go before all other notices."""
    skeleton: Skeleton | None = None
    sample: Sample | None = None
    longest: int | None = None
    rows: int | None = None
    footprint: "Footprint | None" = None

    def __post_init__(self) -> None:
        self.files = pinned_files(self.pins.model, self.store)
        self.config: dict[str, Any] = read_config(self.files) if self.pins.has_model else {}

    def check_rows(self) -> None:
        recipe, tokens, report = self.recipe, self.steps.get(TOKENIZE), None
        if tokens is None or not self.pins.has_data:
            return
        if content := self._stored_file(tokens, "report", "report.json"):
            report = json.loads(content)
        else:
            with self.problems.noted(), handling_rows():
                report = self._sample_report()
        if report is None:
            return
        if report["train_rows"] and FINETUNE in self.steps:
            # Blocks of pre-training text may be more or fewer than its rows.
            is_unsure = recipe.train.objective == "pt" or (self.sample is not None and not self.sample.is_whole)
            self.rows = 1 if recipe.train.objective == "pt" else report["train_rows"]
            self.warnings += recipe.train.warnings_for(self.rows, self.pins.width, at_least=is_unsure)
        self._check_held_out(report)
        if TOKENIZER not in self.files:
            return
        with self.problems.noted():
            self._check_scoring(tokens, report)
        self.longest = longest = longest_sequence(report, recipe.data, recipe.train.objective)
        self.problems += (too_long := model_length_problems(longest, self.config))
        for placed in () if too_long else self.pins.engines:
            limit, remedy = backend_of(placed.engine).longest_sequence(placed.engine, engine_config(self.config))
            self.problems += length_problems(longest, limit, f"the engine {placed.engine.title}", remedy)

    def check_stored_held_out(self) -> None:
        """The gate's settings are in no step's key, so they may be new though every step is stored."""
        tokens = self.steps.get(TOKENIZE)
        content = self._stored_file(tokens, "report", "report.json") if tokens else None
        if content:
            self._check_held_out(json.loads(content))

    def _check_held_out(self, report: dict[str, Any]) -> None:
        self.problems += held_out_problems(self.recipe, report)
        if self.sample is None or self.sample.has_all_held_out:
            self.gate_warnings += too_few_notices(self.recipe, report)
        if (defer := self.recipe.defer) and (rows := self._calibration_rows(report)) is not None:
            self.gate_warnings += too_few_rows(rows, defer.max_error, are_split_off=not defer.data)

    def _calibration_rows(self, report: dict[str, Any]) -> int | None:
        """How many there are. None where only the first rows of many have been read."""
        if not (data := self.recipe.calibration_data):
            is_whole = self.sample is None or self.sample.is_whole
            return calibration_rows(report["train_rows"], report.get("teaching_rows", 0)) if is_whole else None
        tokens = self.steps.get(CALIBRATION_TOKENS)
        if tokens is None or self.pins.calibration is None:
            return None
        if content := self._stored_file(tokens, "report", "report.json"):
            return int(json.loads(content)["different_eval_rows"])
        with self.problems.noted(), handling_rows(), temporary_folder() as scratch:
            files = gather(self.pins.calibration, self._context(scratch))
            sample = take_sample({"files": files}, self.recipe.model_copy(update={"data": data, "gate": None}), None)
            self._add_row_problems(sample.report.problems())
            return int(sample.report.as_json()["different_eval_rows"]) if sample.has_all_held_out else None
        return None

    def check_loads(self) -> None:
        timed = {step.subject.name for step in self.steps if step.role == "speed"}
        for placed in self.pins.engines:
            if placed.engine.title in timed:
                config = text_config(engine_config(self.config))
                self.problems += _load_problems(self.recipe.benchmark, placed, config, self.longest or 0)

    def check_headers(self) -> None:
        base = self.steps.get(FETCH_BASE)
        if self.pins.has_model and base and base.stored is None:
            with self.problems.noted():
                self.skeleton = read_skeleton(self.files)

    def check_training(self) -> None:
        if not self.pins.has_model:
            return
        from tunelathe.train.fit import device_of, fit_problems, merging_problems, scoring_problems

        with self.problems.noted():
            self.skeleton = read_skeleton(self.files)
        train, place = self.recipe.train, self.pins.finetune
        self.notices += train.unused_keys()
        with self.problems.noted():
            longest = self.longest or self.recipe.data.max_length
            kind = kind_of(train.objective)
            self.footprint = kind.footprint(self.config, self.skeleton, train, longest, self.problems)
            found = fit_problems(self.footprint, train, device_of(place, train.processes))
            scorers = {s.place.pool: s.place for each in self.steps.values() if _loads_the_model(s := each.step)}
            for scorer in scorers.values():
                # A pool that does not declare its `gpus` has at least as many as it trains with.
                known = train.processes if scorer.pool and scorer == place and not scorer.machine.gpus else None
                found += scoring_problems(self.footprint, device_of(scorer, known))
            found += merging_problems(self.footprint, self.pins.merge) if MERGE in self.steps else []
            # Without weights a recipe is only being tried out, perhaps far from where it will run.
            (self.problems if place.pool or has_weights(self.files) else self.notices).extend(found)
        if train.method == "qlora" and not place.pool:
            from tunelathe.models.load import require_bitsandbytes

            with self.problems.noted():
                require_bitsandbytes()

    def _check_scoring(self, tokens: Forecast, report: dict[str, Any]) -> None:
        work = tokens.step.work
        if not (isinstance(work, Tokenize) and work.metrics):
            return
        if self.sample:
            cases, origins = self.sample.held_out.cases, self.sample.held_out.origins
        else:
            cases = parse_cases(self._stored_file(tokens, "eval", CASES) or b"")
            origins = parse_rows(self._stored_file(tokens, "origins", ORIGINS) or b"")
        if len(cases) == len(origins):  # or else the store is damaged, and the step will run again
            self._add_row_problems(scoring_problems(cases, origins, self.tokenizer, work.metrics))
        self.notices += cut_off_notices(cases, self.recipe.benchmark.max_new_tokens)
        reasons = [row["reason"] for row in report["rejected"]]
        lost_calls = any("tool" in reason or not cases for reason in reasons if "chat template" in reason)
        if "tool_call" in work.metrics and lost_calls and not ReplyParser.of(self.tokenizer).reads_calls:
            self.problems.append(UNREADABLE_CALLS)

    def _add_row_problems(self, problems: list[str]) -> None:
        self.problems += problems
        self.problems.may_quote_rows |= bool(problems)

    @functools.cached_property
    def tokenizer(self) -> ChatTokenizer:
        return fetch_tokenizer(self.files, self.recipe.model, self.recipe.train)

    def _stored_file(self, step: Forecast, output: str, name: str) -> bytes | None:
        with contextlib.suppress(DamagedStoreError):
            if step.stored and self.store:
                return self.store.blobs.read_file(step.stored.outputs[output], name)
        return None

    def _context(self, scratch: Path) -> Context:
        """Its notices and problems are stored with the run, so it too must not read forgotten rows."""
        fingerprints = fingerprints_in(self.store) if self.store else []
        return Context(scratch, access=self.pins.access, forgotten=lambda: fingerprints)

    def _sample_report(self) -> dict[str, Any]:
        recipe, tokenizer = self.recipe, self.tokenizer if TOKENIZER in self.files else None
        with temporary_folder() as scratch:
            context = self._context(scratch)
            earlier = widening_input(self.store, self.pins.widening, scratch)
            inputs = {"files": gather(self.pins.data, context)} | earlier
            self.sample = sample = take_sample(inputs, recipe, tokenizer)
        report = sample.report.as_json()
        self._add_row_problems(report["problems"])
        self.problems += vocabulary_problems(tokenizer, self.config, sample.report.largest_id) if tokenizer else []
        self.notices += report["notices"]
        return report


def _load_problems(benchmark: Benchmark, placed: PlacedEngine, config: Mapping[str, Any], longest: int) -> list[str]:
    """Why an engine could not be timed as the recipe asks.

    `config` is the text model's, and `longest` the tokens in the longest row.
    """
    engine, backend, at_once = placed.engine, backend_of(placed.engine), max(benchmark.concurrency)
    problems = []
    limit = min(filter(None, [context_of(config), backend.longest_sequence(engine, config)[0]]), default=None)
    asked = (benchmark.prompt_tokens or 0) + (benchmark.output_tokens or FEWEST_OUTPUT_TOKENS)
    if limit and asked > limit:
        problems.append(
            f"A timed prompt and its reply would take at least {asked:,} tokens, and {engine.title} has a context of "
            f"{limit:,}. Lower benchmark.prompt_tokens or benchmark.output_tokens."
        )
    if at_once > engine.most_at_once:
        problems.append(
            f"{engine.title} takes at most {engine.most_at_once:,} requests at once, not {at_once:,}. "
            "Lower benchmark.concurrency."
        )
    tokens = min(asked if benchmark.prompt_tokens else max(asked, longest), limit or 2**63)
    cached = tokens if backend.queues else at_once * tokens
    needed = cached * _cache_bytes_per_token(config)
    machine = placed.benchmark.machine
    room = machine.memory_gb and machine.memory_gb * 2**30 * (machine.gpus or 1)
    room = room if placed.benchmark.pool else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if room and needed > room:
        problems.append(
            f"Timing {engine.title} on {cached:,} tokens at once needs at least {needed / 2**30:,.1f} GiB of cache, "
            f"and its machine has {room / 2**30:,.1f}. Lower benchmark.concurrency or benchmark.prompt_tokens."
        )
    return problems


def _cache_bytes_per_token(config: Mapping[str, Any]) -> int:
    """The size of one token's keys and values in the layers that see the whole context. 0 if it is not known."""
    layers = config.get("num_hidden_layers") or config.get("n_layer") or 0
    layers -= sum(kind != "full_attention" for kind in config.get("layer_types") or ())
    heads = config.get("num_attention_heads") or config.get("n_head") or 1
    head = config.get("head_dim") or (config.get("hidden_size") or config.get("n_embd") or 0) // heads
    shared = 1 if config.get("multi_query") else config.get("num_key_value_heads") or heads
    return int(2 * layers * shared * head * _LEAST_CACHE_BYTES)
