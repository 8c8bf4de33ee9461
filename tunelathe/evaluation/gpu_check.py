"""Proves training on this machine's GPUs, or else on its CPU, with a Llama and rows that are made up on the spot."""

import copy
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM

from tunelathe import hardware
from tunelathe.data.tokens import Sequence, write_cases, write_sequences
from tunelathe.files import write_json
from tunelathe.inference.torch_session import TorchSession
from tunelathe.models.load import best_device, best_dtype, load_model, release_memory
from tunelathe.models.merge import merge
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.train import Lora, Train
from tunelathe.train.adapter import add_adapter
from tunelathe.train.finetune import finetune, require_cuda
from tunelathe.train.likelihood import score_sequences
from tunelathe.train.scorer import Scorer
from tunelathe.work.base import Context
from tunelathe.work.kinds import Finetune

_STEPS, _WARM_UP_STEPS, _CHECKPOINT_STEP = 24, 4, 20
_ROW_TOKENS, _ANSWER = 384, [*range(10, 17)] * 16


@dataclass(frozen=True)
class _Size:
    width: int
    layers: int
    vocabulary: int
    rows: int
    """In a step, for each process."""
    matrix: int
    """The side of the matrices whose product measures the device."""


_SIZES = {"cuda": _Size(2048, 8, 32768, 32, 8192), "cpu": _Size(256, 2, 512, 2, 1024)}


@dataclass
class KeptCheckpoint:
    """The checkpoints of a training that makes only one, in a folder."""

    folder: Path

    def save(self, step: int, folder: Path) -> None:
        shutil.copytree(folder, self.folder)

    def load(self, target: Path) -> bool:
        return self.folder.exists() and bool(shutil.copytree(self.folder, target, dirs_exist_ok=True))


@dataclass
class GpuCheck:
    scratch: Path
    say: Callable[[str, bool, str], None]
    """Takes each finding as it is made: what was tried, whether it held, and the figures."""
    faults: list[str] = field(default_factory=list)

    def run(self) -> dict[str, Any]:
        require_cuda()
        self._device, self._processes = best_device(), max(1, torch.cuda.device_count())
        self._size, is_gpu = _SIZES[self._device.type], self._device.type == "cuda"
        self._inputs = {"weights": self._save_model(), "tokenizer": self._save_tokenizer()}
        self._inputs["eval"] = self._save_rows("eval", 8)
        self._inputs["train"] = self._save_rows("train", _STEPS * self._size.rows * self._processes)
        self._prove_tree()
        release_memory()
        metrics, adapter, speed = self._train_and_resume()
        release_memory()
        self._merge_and_score(adapter, metrics)
        rate = matmul_rate(self._device, self._size.matrix)
        return {
            "passed": not self.faults,
            "faults": self.faults,
            "device": torch.cuda.get_device_name() if is_gpu else hardware.cpu(),
            "gpus": self._processes if is_gpu else 0,
            "tokens_per_s": speed,
            "matmul_tflops": rate / 1e12,
            "matmul_share": speed * self._operations_per_token() / (rate * self._processes),
        }

    def _note(self, what: str, holds: bool, figures: str) -> None:
        self.say(what, holds, figures)
        self.faults += [] if holds else [f"{what}: {figures}"]

    def _prove_tree(self) -> None:
        """Compare the tree's scores and gradient with float32's, allowing a few times the model's own rounding."""
        prompt = _noise(0, 200)
        rows = [_row(prompt + _noise(1, 150)), _row(prompt + _noise(2, 9)), _row(_noise(3, 300))]
        model = load_model(self._inputs["weights"], device=self._device)
        add_adapter(model, Lora())
        for weight in model.parameters():
            if weight.requires_grad:  # half of them start at zero, which would hide the other half's gradient
                weight.data.normal_(std=0.01)
        model.set_attn_implementation("eager")
        scorer, notices = Scorer(model, self._device), list[str]()
        exact, own = _scores_and_gradient(copy.deepcopy(scorer).float(), rows), _scores_and_gradient(scorer, rows)
        scorer.choose_layout(rows[0], notices)
        for name, *each in zip(("scores", "gradient"), exact, own, _scores_and_gradient(scorer, rows), strict=True):
            rounding, error = (float((values - each[0]).norm() / each[0].norm()) for values in each[1:])
            figures = f"off by {error:.1e} from float32, and the model's own code by {rounding:.1e}."
            self._note(f"the tree's {name}", not notices and error < 3 * rounding + 1e-4, " ".join([figures, *notices]))

    def _train_and_resume(self) -> tuple[dict[str, Any], Path, float]:
        """Returns the metrics and the adapter of an unbroken training, and its tokens per second."""
        ends: list[float] = []
        rows = self._size.rows * self._processes
        train = Train(
            epochs=1, batch_size=rows, learning_rate=1e-3, eval_steps=_STEPS, checkpoint_steps=_CHECKPOINT_STEP
        )
        work = Finetune(train=train)
        checkpoints = KeptCheckpoint(self.scratch / "checkpoint")
        context = self._context(progress=lambda _: ends.append(time.perf_counter()), checkpoints=checkpoints)
        result = finetune(work, self._inputs, context)
        losses, seconds = result.metrics["losses"], ends[_CHECKPOINT_STEP - 2] - ends[_WARM_UP_STEPS - 1]
        figures = " ".join([f"the loss went from {losses[0]:.3f} to {losses[-1]:.3f}.", *context.notices])
        self._note("training", losses[-1] < 0.95 * losses[0] and not context.notices, figures)
        release_memory()
        again = finetune(work, self._inputs, self._context(checkpoints=checkpoints)).metrics
        apart, step = float(np.abs(np.subtract(again["losses"], losses)).max()), again["resumed_from_step"]
        figures = f"from step {step}, its losses differ by {apart:.1e} from an unbroken run's."
        self._note("resuming", step == _CHECKPOINT_STEP and apart < 0.01 * losses[0], figures)
        tokens = (_CHECKPOINT_STEP - 1 - _WARM_UP_STEPS) * rows * _ROW_TOKENS
        return result.metrics, result.outputs["adapter"], tokens / seconds

    def _merge_and_score(self, adapter: Path, metrics: dict[str, Any]) -> None:
        merged = merge(self._inputs | {"adapter": adapter}, self._context()).outputs["model"]
        scored = score_sequences(load_model, "sft", "accuracy", self._inputs | {"weights": merged}, self._context())
        loss, trained = scored.metrics["loss"], metrics["evaluations"][-1]["loss"]
        figures = f"the held-out loss is {loss:.3f} merged, and was {trained:.3f} in training."
        self._note("merging and scoring", abs(loss - trained) < 0.1 * (metrics["losses"][0] - trained), figures)
        session, prompts = TorchSession(merged, ChatTokenizer(merged)), [_noise(n, 20 + n) + _ANSWER for n in range(8)]
        pairs: list[tuple[int, int]] = []
        for prompt, reply in zip(prompts, session.generate(prompts, 8), strict=True):
            pairs += zip(reply.token_ids, session.next_tokens(prompt, reply.token_ids).best, strict=False)
        same = sum(token == best for token, best in pairs)
        self._note("generating", same > len(pairs) / 2, f"{same} of {len(pairs)} tokens are the forward pass's own.")

    def _operations_per_token(self) -> float:
        """Of the frozen weights' products, forward and backward. Attention and the adapter are not counted."""
        width = self._size.width
        layer = width * width * (2 + 2 / 2 + 3 * 4)
        return 4 * (self._size.layers * layer + width * self._size.vocabulary * len(_ANSWER) / _ROW_TOKENS)

    def _context(self, **fields: Any) -> Context:
        return Context(Path(tempfile.mkdtemp(dir=self.scratch)), **fields)

    def _save_model(self) -> Path:
        size, folder = self._size, self.scratch / "base"
        shape: dict[str, Any] = {"hidden_size": size.width, "intermediate_size": 4 * size.width}
        shape |= {"num_attention_heads": size.width // 128, "num_key_value_heads": size.width // 256}
        torch.manual_seed(0)
        with self._device:
            model = LlamaForCausalLM(LlamaConfig(vocab_size=size.vocabulary, num_hidden_layers=size.layers, **shape))
        torch.nn.Module.to(model, best_dtype(self._device))
        model.save_pretrained(folder)
        return folder

    def _save_tokenizer(self) -> Path:
        (folder := self.scratch / "tokenizer").mkdir()
        tokenizer = Tokenizer(models.WordLevel({f"<{n}>": n for n in range(self._size.vocabulary)}, "<0>"))
        tokenizer.add_special_tokens(["<2>"])
        tokenizer.save(str(folder / "tokenizer.json"))
        write_json(folder / "tokenizer_config.json", {"eos_token": "<2>"})
        return folder

    def _save_rows(self, name: str, count: int) -> Path:
        (folder := self.scratch / name).mkdir()
        write_cases(folder, [])
        with write_sequences(folder) as writer:
            for number in range(count):
                writer.add([_row(_noise(count + number, _ROW_TOKENS - len(_ANSWER)))])
        return folder


def matmul_rate(device: torch.device, side: int) -> float:
    """The operations per second that a device reaches on a product of large matrices, in training's type."""
    matrix, seconds = torch.randn(side, side, device=device, dtype=best_dtype(device)), []
    for _ in range(7):
        start = time.perf_counter()
        for _ in range(10):
            product = matrix @ matrix
        product[0, 0].item()  # which waits for the device
        seconds.append((time.perf_counter() - start) / 10)
    return 2 * side**3 / statistics.median(seconds)


def _noise(seed: int, length: int) -> list[int]:
    return list(np.random.default_rng(seed).integers(20, 500, length).tolist())


def _row(prompt: list[int]) -> Sequence:
    return Sequence(prompt + _ANSWER, [False] * len(prompt) + [True] * len(_ANSWER))


def _scores_and_gradient(scorer: Scorer, rows: list[Sequence]) -> tuple[torch.Tensor, torch.Tensor]:
    scores, trained = scorer(rows), [weight for weight in scorer.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(scores.mean(), trained, materialize_grads=True)
    return scores.detach(), torch.cat([gradient.float().flatten() for gradient in gradients])
