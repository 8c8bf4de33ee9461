"""The training loop: optimizer steps, evaluation, checkpoints, and what to do when memory runs out."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tunelathe.data.trained_answers import LABELS_FILE
from tunelathe.errors import InputError, TunelatheError
from tunelathe.files import read_json
from tunelathe.models.load import release_memory
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.progress import Progress
from tunelathe.recipe.train import Train
from tunelathe.train import memory
from tunelathe.train.batching import in_batches, shared_tokens, step_examples
from tunelathe.train.distributed.loading import read_whole
from tunelathe.train.distributed.parallel import World, replicate, require_sharded, shard, whole
from tunelathe.train.grpo.learner import RewardLearner
from tunelathe.train.job import Hooks, Job, NonFiniteError, ShrinkError, StoppedError
from tunelathe.train.kernels.attention import FlexLayout
from tunelathe.train.learner import AnswerLearner
from tunelathe.train.model import prepare
from tunelathe.train.objectives import RULES
from tunelathe.train.passes import Passes
from tunelathe.train.rows import Rows
from tunelathe.train.state import State
from tunelathe.train.trend import is_falling_fast

CHECKPOINT_SECONDS = 300
_SMALLEST_BUDGET = 64
_MOST_ROUNDS = 3

T = TypeVar("T")


def learning_rate(settings: Train, step: int, steps: int) -> float:
    """The learning rate of the step that follows `step` finished ones."""
    warmup = math.ceil(settings.warmup * steps if settings.warmup < 1 else settings.warmup)
    if step < warmup:
        return settings.peak_learning_rate * (step + 1) / (warmup + 1)
    done = (step - warmup) / (steps - warmup)
    share = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}[settings.schedule]
    return settings.peak_learning_rate * share


class Training:
    """One process's training. Every process makes the same calls in the same order."""

    def __init__(self, job: Job, world: World, hooks: Hooks) -> None:
        self.notices: list[str] = []
        self._job, self._world, self._hooks = job, world, hooks
        self._settings = settings = job.settings
        tokenizer = ChatTokenizer(job.inputs["tokenizer"])
        names = ("train", "eval") if settings.evaluates else ("train",)
        self.splits = {name: Rows(job.inputs[name], settings.objective, tokenizer, settings.seed) for name in names}
        if not all(self.splits.values()):
            raise InputError("There are no held-out rows to evaluate on. Set data.eval, or raise data.holdout.")
        self._plan_rounds()
        self.notices += settings.unused_keys()
        if settings.warmup >= self._round:
            self.notices.append(
                f"train.warmup outlasts the run, which ends at step {self._round:,}, so the rate never peaks."
            )
        sample = self.splits["train"].examples([0])[0][0]
        self._model = prepare(job, tokenizer, sample, world, self.notices)

        scorer = self._model.scorer
        too_large = settings.sharding == "auto" and settings.method != "qlora" and not memory.fits_one_device(scorer)
        sharded = world.size > 1 and (settings.sharding == "fsdp" or too_large)
        if sharded:
            shard(scorer, world, self._model.unread)
        else:
            read_whole(self._model.unread)
            scorer.to(world.device)
        scorer.choose_layout(sample, self.notices)
        if sharded:
            require_sharded(scorer)
        rows = self.splits["train"]
        rows.longest += settings.max_new_tokens if job.rewards else 0
        shared = shared_tokens(rows.examples(next(iter(step_examples(len(rows), settings)))))
        budget = world.least(memory.choose_budget(scorer, rows.longest, world.size if sharded else 1, shared))
        if scorer.layout is FlexLayout and world.size == 1 and settings.method != "full" and not scorer.recomputes:
            scorer.use_graphs(sample, budget // 2)  # recordings keep memory of their own
        module = replicate(scorer) if world.size > 1 and not sharded else scorer
        self.passes = Passes(scorer, module, settings, world, budget)
        for _ in range(job.shrinks):
            self._shrink()

        self.state = State(scorer, self.splits, world, job.scratch)
        parameters = self.state.parameters.values()
        groups = [  # as everywhere, norms and biases do not decay
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, fused=True)
        self._learner = (RewardLearner if job.rewards else AnswerLearner)(job, self.passes, self.state, self.splits)
        if job.resume:
            self.state.load(self._optimizer, job.resume)
        if world.device.type == "cpu":
            self.state.history.cpu_dtype = "float32" if scorer.is_exact else "bfloat16"
        self._next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS

    def _plan_rounds(self) -> None:
        """A round is one whole schedule of the rate. Only a training whose length is left to us may take more."""
        settings = self._settings
        rows = len(self.splits["train"])
        labels = len(read_json(self._job.inputs["labels"] / LABELS_FILE)) if "labels" in self._job.inputs else 0
        epochs = settings.epochs_for(rows, labels)
        self._round = settings.model_copy(update={"epochs": epochs}).total_steps(rows)
        is_open = settings.objective == "sft" and not (settings.epochs or settings.max_steps or settings.chooses)
        # On free text that comes again, a falling loss only shows that the rows are being learned by heart.
        rounds = _MOST_ROUNDS if labels else 2 if epochs == 1 else 1
        self._most_rounds = rounds if is_open else 1
        self._settings = settings.model_copy(update={"epochs": epochs * self._most_rounds})

    @property
    def _steps(self) -> int:
        """Where it ends, as far as is known: after the first round at whose end it no longer learns fast."""
        losses = self.state.history.losses
        end = self._round
        while end <= len(losses) and end < self._round * self._most_rounds:
            if end == len(losses) and not is_falling_fast(losses[-self._round :]):
                break
            end += self._round
        return end

    def run(self) -> dict[str, Any]:
        """Train to the end, leave the result in the job's output folder, and return the metrics."""
        with self._learner.opened(self._hooks):
            return self._run()

    def _run(self) -> dict[str, Any]:
        history, settings = self.state.history, self._settings
        resumed_from = history.step
        if not resumed_from and RULES[settings.objective].needs_reference:
            self._note_references()
        for numbers in step_examples(len(self.splits["train"]), settings, resumed_from):
            if history.step == self._steps:
                break
            if settings.early_stopping and history.since_best >= settings.early_stopping:
                self.notices.append(f"Stopped early, at step {history.step} of {self._steps}.")
                break
            self._step(numbers)
            self._evaluate_if_due()
            self._checkpoint_if_due()
            self._hooks.progress(self._progress())
        if settings.keep_best:
            self.state.return_to_best()
        self._optimizer.zero_grad()
        self._model.save(self.state, self._world, self._job.output)
        kept = history.evaluations[-1 - history.since_best]["step"] if settings.keep_best else history.step
        return dataclasses.asdict(history) | {"resumed_from_step": resumed_from, "kept_step": kept}

    def _step(self, numbers: list[int]) -> None:
        history = self.state.history
        start = time.perf_counter()
        share, tokens = self._within_memory(functools.partial(self._learner.gradient, numbers, self._steps))
        computed = self.passes.scorer.computed_tokens
        limit = self._settings.max_grad_norm or math.inf
        norm = whole(torch.nn.utils.clip_grad_norm_(self.state.parameters.values(), limit, foreach=True))
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate(self._settings, history.step % self._round, self._round)
        # Adam leaves out a bad step by itself, so a GPU need not be waited for until all its work is launched.
        self._optimizer.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
        self._optimizer.step()
        loss = self._world.total(share).item()
        if not math.isfinite(loss + norm.item()):
            raise NonFiniteError(history.step + 1, self.passes.culprits(self.splits["train"], numbers) or numbers)
        history.losses.append(loss)
        history.tokens += tokens
        history.computed_tokens += int(self._world.total(torch.tensor(computed)))
        history.train_seconds += time.perf_counter() - start

    def _note_references(self) -> None:
        """Score the reference model, in the first epoch's batches so that the first loss has no rounding error."""
        rows = self.splits["train"]
        first_epoch = self._settings.model_copy(update={"epochs": 1})
        batches = [(rows, numbers) for numbers in step_examples(len(rows), first_epoch)]
        if held_out := self.splits.get("eval"):
            batches += [(held_out, numbers) for numbers in in_batches(len(held_out), self._settings.batch_size)]
        for done, (split, numbers) in enumerate(batches, 1):
            if split.reference[numbers].isnan().any():
                start = time.perf_counter()
                self._within_memory(functools.partial(self.passes.note_reference, split, numbers))
                self.state.history.train_seconds += time.perf_counter() - start
                self._checkpoint_if_due()
                self._hooks.progress(Progress("reference model", done, len(batches), "batch"))

    def _evaluate_if_due(self) -> None:
        history, settings = self.state.history, self._settings
        every = settings.eval_steps or settings.steps_per_epoch(len(self.splits["train"]))
        if settings.evaluates and (history.step % every == 0 or history.step == self._steps):
            figures = self._within_memory(self._learner.evaluate)
            if not math.isfinite(figures["loss"]):
                raise TunelatheError(
                    f"The loss on rows not trained on is not finite at step {history.step}. Lower the learning rate."
                )
            history.evaluations.append({"step": history.step} | figures)
            if settings.keep_best and history.since_best == 0:
                self.state.remember_as_best()

    def _checkpoint_if_due(self) -> None:
        step, every = self.state.history.step, self._settings.checkpoint_steps
        due = step > 0 and step % every == 0 if every else time.monotonic() > self._next_checkpoint
        stop, due = self._world.anyone(self._hooks.should_stop(), due and step < self._steps)
        if stop or due:
            start, folder = time.monotonic(), self._job.scratch / f"checkpoint-{self._world.least(time.time_ns())}"
            self.state.save(self._optimizer, folder)
            if self._world.local_rank == 0:
                self._hooks.checkpoint(step, folder)
            # A large model's checkpoints may take a twentieth of the time, no more.
            self._next_checkpoint = time.monotonic() + max(CHECKPOINT_SECONDS, 20 * (time.monotonic() - start))
        if stop:
            raise StoppedError

    def _within_memory(self, passes: Callable[[], T]) -> T:
        """Run passes, again in smaller parts if memory runs out. The parts add up to the same gradient."""
        while True:
            self._optimizer.zero_grad()
            self.passes.scorer.computed_tokens = 0
            try:
                return passes()
            except (RuntimeError, MemoryError) as error:
                if not memory.is_out_of_memory(error):
                    raise
                if self._world.size > 1:
                    raise ShrinkError from error
            release_memory()  # out here, where the traceback no longer holds the tensors
            self._shrink()

    def _shrink(self) -> None:
        scorer = self.passes.scorer
        if scorer.graphs:
            scorer.graphs = None
        elif self.passes.budget > max(_SMALLEST_BUDGET, self.splits["train"].longest // 2):
            self.passes.budget //= 2
        elif not scorer.recomputes:
            scorer.recompute_activations()
        elif self.passes.budget > 1:
            self.passes.budget = 1
        else:
            raise TunelatheError(
                "Training runs out of memory even on one example at a time. "
                "Lower data.max_length, use train.method lora or qlora, or give it more or larger GPUs."
            )

    def _progress(self) -> Progress:
        history = self.state.history
        measured = {"eval_loss": history.evaluations[-1]["loss"]} if history.evaluations else {}
        return Progress(done=history.step, total=self._steps, unit="step", values=self._learner.latest | measured)
