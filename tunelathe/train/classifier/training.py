"""A classifier's training: a trial that the validation rows judge, and then the classifier that is kept."""

import dataclasses
import time
from collections import Counter
from typing import Literal, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from tunelathe.data.label_tokenizer import LabelTokenizer
from tunelathe.errors import InputError
from tunelathe.files import read_json, write_json
from tunelathe.inference.evidence import label_evidence
from tunelathe.metrics.confidence import fit_confidence
from tunelathe.models.classifier import Dense, Encoder, load_base_encoder
from tunelathe.models.encoder_folder import CLASSIFIER_MARK, TRAINED_MODEL, TRIAL
from tunelathe.progress import Progress
from tunelathe.train.classifier.heads import CosineHead, linear_head, row_losses, tag_thresholds
from tunelathe.train.classifier.rows import LabelledRows
from tunelathe.train.classifier.tuning import Tuning
from tunelathe.train.job import Hooks, Job, StoppedError
from tunelathe.train.launch import Outcome
from tunelathe.train.loop import CHECKPOINT_SECONDS
from tunelathe.train.state import History
from tunelathe.work.base import Context
from tunelathe.work.certificate import CERTIFICATE_FILE, Certificate

Method = Literal["frozen", "full"]
_MOST_REFITTED_ROWS = 5000
"""Above this, the validation rows are under a tenth, and would add too little to be worth a second training."""
_FEW_ROWS = 20
_MOST_HEAD_ROWS = 100_000
_MOST_HEAD_TARGETS = 20_000_000
"""Rows times labels."""


class Trial(BaseModel):
    """What the validation rows decided."""

    method: Method
    scores: dict[Method, float] = {}
    loss: float | None = None
    thresholds: list[float] = []
    """Each tag's, as a logit."""
    certificate: Certificate = Certificate()
    """Its confidence, which is fitted before the validation rows are learned."""
    steps: int = 0


class Fitted(NamedTuple):
    encoder: Encoder
    head: Dense
    history: History


def train_classifier(job: Job, hooks: Hooks, context: Context) -> Outcome:
    job.resume = job.scratch / "resume" if context.checkpoints.load(job.scratch / "resume") else None
    history, trial, resumed_from = _Training(job, hooks).run()
    metrics = dataclasses.asdict(history) | {"resumed_from_step": resumed_from, "kept_step": history.step}
    metrics |= {
        "method": trial.method,
        "validation_scores": trial.scores,
        "certificate": trial.certificate.model_dump(),
    }
    settings = LabelTokenizer(job.inputs["tokenizer"]).settings
    if settings.are_tags:
        logits = torch.tensor(trial.thresholds or [0.0] * len(settings.labels))
        metrics["thresholds"] = dict(zip(settings.labels, logits.sigmoid().round(decimals=3).tolist(), strict=True))
    notices = job.settings.unused_keys()
    if trial.method == "frozen" and "full" in trial.scores:
        notices.append(
            f"The encoder stays frozen, since it then scores {trial.scores['frozen']:.1%} on the validation rows, "
            f"against {trial.scores['full']:.1%} when it is tuned."
        )
    return metrics, notices


class _Training:
    def __init__(self, job: Job, hooks: Hooks) -> None:
        self._job = job
        self._hooks = hooks
        self._tokenizer = LabelTokenizer(job.inputs["tokenizer"])
        self._are_tags = self._tokenizer.settings.are_tags
        self._names = LabelledRows.of_names(self._tokenizer)
        saved = read_json(job.resume / TRIAL) if job.resume else None
        self._trial = Trial(**saved) if saved else None
        self._resumed_from = 0
        self._known: dict[bytes, Tensor] = {}
        """The base encoder's embedding of each text that it has been given."""

    def run(self) -> tuple[History, Trial, int]:
        """Save the classifier. Returns its history, its trial, and the step that it continued from."""
        job = self._job
        training, validation = (LabelledRows.stored(job.inputs[name], self._tokenizer) for name in ("train", "eval"))
        if not (validation or job.refits):
            raise InputError("A search takes training prompts that come only once, to choose by. Remove `search`.")
        if job.refits and len(training) > _MOST_REFITTED_ROWS:
            training, validation = _with_rare_labels(training, validation)
        asked = job.settings.method
        has_a_choice = asked == "auto" or self._are_tags
        if job.refits and not (validation and has_a_choice):
            self._trial = Trial(method="frozen" if asked == "frozen" else "full")
        fitted = None
        if self._trial is None:
            self._trial, fitted = self._try_out(training, validation)
        trial = self._trial
        is_cheap = trial.method == "frozen" or len(training) <= _MOST_REFITTED_ROWS
        if fitted is None or (job.refits and is_cheap):
            fitted = self._fit(trial.method, training + validation)
        self._save(fitted, trial)
        return fitted.history, trial, self._resumed_from

    def _try_out(self, training: LabelledRows, validation: LabelledRows) -> tuple[Trial, Fitted]:
        asked = self._job.settings.method
        methods: list[Method] = [method for method in ("frozen", "full") if asked in (method, "auto")]
        fitted = {method: self._fit(method, training) for method in methods}
        targets = validation.targets
        trials = {}
        row_scores = {}
        for method, (encoder, head, _) in fitted.items():
            logits = head(encoder.outputs(validation.ids)).detach()
            thresholds = tag_thresholds(logits, targets) if self._are_tags else torch.zeros(0)
            loss = row_losses(logits, targets, are_tags=self._are_tags).mean().item()
            row_scores[method] = _row_scores(logits, targets, thresholds)
            served = logits - thresholds if self._are_tags else logits
            evidence = label_evidence(served.numpy(), are_tags=self._are_tags)
            certificate = fit_confidence(evidence.tolist(), (row_scores[method] == 1).tolist())
            trials[method] = Trial(method=method, loss=loss, thresholds=thresholds.tolist(), certificate=certificate)
        trial = trials[methods[0] if len(methods) == 1 else _better(row_scores)]
        trial.scores = {method: float(scores.mean()) for method, scores in row_scores.items()}
        trial.steps = max(each.history.step for each in fitted.values())
        return trial, fitted[trial.method]

    def _fit(self, method: Method, rows: LabelledRows) -> Fitted:
        encoder = load_base_encoder(self._job.inputs["weights"], self._tokenizer.prompt_tokens)
        sample = _head_sample(rows) + self._names
        embeddings = self._base_embeddings(encoder, sample)
        if method == "frozen":
            return Fitted(encoder, linear_head(embeddings, sample.targets, are_tags=self._are_tags), History())
        head = CosineHead(embeddings, sample.targets, are_tags=self._are_tags)
        job = self._job
        tuning = Tuning(encoder, head, rows + self._names, job.settings, job.scratch, are_tags=self._are_tags)
        self._tune(tuning)
        return Fitted(encoder, head.as_dense(), tuning.state.history)

    def _base_embeddings(self, encoder: Encoder, rows: LabelledRows) -> Tensor:
        keys = [text.tobytes() for text in rows.texts]
        new = [at for at, key in enumerate(keys) if key not in self._known]
        for start in range(0, len(new), 1000):
            self._hooks.progress(Progress("embedding", start, len(new), "row"))
            places = new[start : start + 1000]
            self._known |= zip([keys[at] for at in places], encoder.outputs(rows.take(places).ids), strict=True)
            if self._hooks.should_stop():
                raise StoppedError
        return torch.stack([self._known[key] for key in keys])

    def _tune(self, tuning: Tuning) -> None:
        """Run it to its end, from the checkpoint if there is one. Steps are counted on from the trial's."""
        job = self._job
        earlier = self._trial.steps if self._trial else 0
        if job.resume:
            tuning.state.load(tuning.optimizer, job.resume)
            self._resumed_from = earlier + tuning.state.history.step
            job.resume = None
        history = tuning.state.history
        every = job.settings.checkpoint_steps
        due_at = time.monotonic() + CHECKPOINT_SECONDS
        for _ in tuning.run():
            is_due = history.step % every == 0 if every else time.monotonic() > due_at
            must_stop = self._hooks.should_stop()
            if must_stop or (is_due and history.step < tuning.steps):
                self._checkpoint(tuning, earlier + history.step)
                due_at = time.monotonic() + CHECKPOINT_SECONDS
            if must_stop:
                raise StoppedError
            doing = "again, with the validation rows" if earlier else ""
            self._hooks.progress(Progress(doing, history.step, tuning.steps, "step", {"loss": history.losses[-1]}))

    def _checkpoint(self, tuning: Tuning, step: int) -> None:
        folder = self._job.scratch / f"checkpoint-{step}"
        tuning.state.save(tuning.optimizer, folder)
        if self._trial:
            write_json(folder / TRIAL, self._trial.model_dump())
        self._hooks.checkpoint(step, folder)

    def _save(self, fitted: Fitted, trial: Trial) -> None:
        """Each tag's threshold goes into the head's bias, so that any program can compare the logits with 0."""
        encoder, head, _ = fitted
        if trial.thresholds:
            head.bias.data -= torch.tensor(trial.thresholds)
        encoder.layers.append(head)
        setattr(encoder.transformer.config, CLASSIFIER_MARK, True)
        encoder.save(self._job.output / TRAINED_MODEL)
        write_json(self._job.output / TRIAL, trial.model_dump())
        write_json(self._job.output / CERTIFICATE_FILE, trial.certificate.model_dump())


def _with_rare_labels(training: LabelledRows, validation: LabelledRows) -> tuple[LabelledRows, LabelledRows]:
    """Give training back the validation rows of labels that cannot spare them."""
    counts = Counter(number for numbers in training.labels for number in numbers)
    is_rare = np.array([any(counts[each] < _FEW_ROWS for each in numbers) for numbers in validation.labels], bool)
    rare, others = (validation.take(np.flatnonzero(side).tolist()) for side in (is_rare, ~is_rare))
    return training + rare, others


def _head_sample(rows: LabelledRows) -> LabelledRows:
    """The rows that a head is fitted to: all, or a seeded sample that bounds time and memory."""
    most = min(_MOST_HEAD_ROWS, _MOST_HEAD_TARGETS // rows.label_count)
    return rows if len(rows) <= most else rows.take(np.random.default_rng(0).permutation(len(rows))[:most].tolist())


def _row_scores(logits: Tensor, targets: Tensor, thresholds: Tensor) -> np.ndarray:
    """Whether each row's label is right, or with thresholds the F1 of its tags."""
    given = logits > thresholds if len(thresholds) else torch.zeros_like(targets).scatter(1, logits.argmax(1, True), 1)
    counted = given.sum(1) + targets.sum(1)
    return torch.where(counted > 0, 2 * (given & targets).sum(1) / counted, 1).numpy()


def _better(row_scores: dict[Method, np.ndarray]) -> Method:
    """Tuning nearly always helps, and the rows are few. So it loses only by more than a standard error."""
    gains = row_scores["full"] - row_scores["frozen"]
    return "frozen" if gains.mean() < -gains.std() / np.sqrt(len(gains)) else "full"
