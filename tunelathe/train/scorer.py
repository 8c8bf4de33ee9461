"""One module that gives a number for every target of a micro-batch: its log-probability, or a reward model's score.

It runs the batch as a prefix tree where that gives the model's own numbers, and as a padded batch where it does not.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from tunelathe.data.tokens import Sequence
from tunelathe.models.architecture import blocks_of
from tunelathe.train.kernels.attention import IMPLEMENTATION, FlexLayout, Layout, layouts_for
from tunelathe.train.kernels.fused import fuse, trim_last_block, unfuse
from tunelathe.train.kernels.graphs import Graphs
from tunelathe.train.kernels.head import pick, target_log_probs
from tunelathe.train.kernels.pointwise import Pointwise, compiled_pointwise
from tunelathe.train.tree import build_tree

_PROBE_TOKENS = 48
_FLOAT32_LIMIT, _TIMES_THE_NOISE = 1e-3, 3


class Scorer(torch.nn.Module):
    """A model that scores the targets of sequences. It stays in eval mode, which switches every dropout off."""

    def __init__(self, model: PreTrainedModel, device: torch.device, score: torch.nn.Linear | None = None) -> None:
        super().__init__()
        self.model = model
        self.score = score
        self.device = device
        self.layout: type[Layout] | None = None
        """None runs padded batches."""
        self.autocast = False
        self.recomputes = False
        self.graphs: Graphs | None = None
        self.computed_tokens = 0
        self._windows_seen: set[int | None] = set()
        self._tries_backward = False

    @property
    def blocks(self) -> list[torch.nn.Module]:
        return blocks_of(self.model)

    def forward(self, work: list[Sequence] | Callable[[PreTrainedModel], Tensor]) -> Tensor:
        """Score sequences, or call a function on the model. Only within this call are sharded weights whole."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
            if callable(work):
                return work(self.model)
            return self._padded(work) if self.layout is None else self._tree(work, self.layout)

    def next_logits(self, layout: Layout) -> Tensor:
        """The logits after each target node of a tree."""

        def run(model: PreTrainedModel) -> Tensor:
            layout.nodes = layout.nodes.to(self.device)
            hidden = model.base_model(**layout.inputs).last_hidden_state[0]
            logits: Tensor = model.get_output_embeddings()(hidden[torch.from_numpy(layout.tree.target_node)])
            softcap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
            return softcap * torch.tanh(logits / softcap) if softcap else logits

        logits: Tensor = self(run)
        return logits

    def recompute_activations(self) -> None:
        """Gradient checkpointing. transformers' own works only in training mode, which would switch dropout on."""
        if not self.recomputes:
            self.recomputes = True
            for block in self.blocks:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    @property
    def is_exact(self) -> bool:
        """Whether it computes in float32."""
        return self.model.dtype == torch.float32 and not self.autocast

    @torch.no_grad()
    def choose_layout(self, sample: Sequence, notices: list[str], *, trains: bool = True) -> None:
        """Take the fastest layout that gives the model's own numbers, on rows that branch and rows that do not.

        One that `trains` must have a backward pass too, whose kernel may not fit a card that the forward one fits.
        """
        ids = sample.input_ids[:_PROBE_TOKENS]
        half = ids[: len(ids) // 2]
        rows = [ids, half + half[::-1] + ids[:1], ids[::-1]]
        probe = [Sequence(row, [False] + [True] * (len(row) - 1)) for row in rows]
        original = self.model.config._attn_implementation or "eager"
        self.model.set_attn_implementation("eager")  # the others pass over soft caps
        expected = self(probe)
        limit = _FLOAT32_LIMIT + (0 if self.is_exact else _TIMES_THE_NOISE * self._rounding_noise(probe, expected))
        self._tries_backward = trains
        for layout in layouts_for(self.device):
            self.layout = layout
            compiles = layout is FlexLayout and self.device.type == "cuda"
            fuse(self.model, compiled_pointwise() if compiles else Pointwise())
            if not (fault := self._fault(probe, expected, limit)):
                break
            slower = "without FlexAttention" if self.layout is FlexLayout else "on padded batches"
            notices.append(
                f"{type(self.model).__name__} failed the prefix-tree self-check ({fault}), so it runs {slower}."
            )
        else:
            self.layout = None
            unfuse(self.model)
            self.model.set_attn_implementation(original)
        self._tries_backward = False
        if self.layout and self.device.type == "cpu":
            trim_last_block(self.blocks[-1])
        self.computed_tokens = 0

    def use_graphs(self, sample: Sequence, most_nodes: int) -> None:
        """Replay the passes over trees up to that size as CUDA graphs, if the model can be recorded."""
        layout = FlexLayout(build_tree([Sequence(sample.input_ids[:2], [False, True])]))
        layout.nodes = layout.nodes.to(self.device)
        graphs = Graphs(self.model.base_model, most_nodes)
        self.graphs = graphs if graphs.can_record(layout) else None

    def _rounding_noise(self, probe: list[Sequence], expected: Tensor) -> float:
        """How far the model's own numbers move when its embeddings move by bfloat16's last digit."""

        def nudge(_module: object, _inputs: object, states: Tensor) -> Tensor:
            signs = torch.arange(states.shape[-1], device=states.device) % 2 * 2 - 1
            return (states * (1 + signs * torch.finfo(torch.bfloat16).eps)).to(states.dtype)

        with self.model.get_input_embeddings().register_forward_hook(nudge):
            return float((self(probe) - expected).abs().mean())

    def _fault(self, probe: list[Sequence], expected: Tensor, limit: float) -> str | None:
        """Why the present layout cannot stand for the model's own forward pass, if it cannot."""
        self._windows_seen.clear()
        try:
            self.model.set_attn_implementation(IMPLEMENTATION)
            difference = (self(probe).cpu() - expected.cpu()).abs().mean().item()
        except (TypeError, ValueError, KeyError, AttributeError, RuntimeError) as error:
            if reset := getattr(self, "reset_iter_state", None):  # FSDP would keep the layer that failed unsharded
                reset()
            return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
        # A short probe cannot see a window that a model keeps in its mask alone, so that is asked for by name.
        config = self.model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
        window = getattr(config, "sliding_window", None) if "sliding_attention" in kinds else None
        if not (self._windows_seen and kinds <= {"full_attention", "sliding_attention"}):
            return "it has layers that do not use transformers' attention"
        if window and window not in self._windows_seen:
            return "it does not tell attention of its sliding window"
        return None if difference < limit else f"its scores differ by {difference:.2g}, and the limit is {limit:.2g}"

    def _tree(self, sequences: list[Sequence], layout_type: type[Layout]) -> Tensor:
        layout = layout_type(build_tree(sequences))
        layout.tries_backward = self._tries_backward
        tree = layout.tree
        layout.nodes = layout.nodes.to(self.device)
        nodes, targets = (torch.from_numpy(array).to(self.device) for array in (tree.target_node, tree.target_token))
        if self.graphs and torch.is_grad_enabled():
            hidden = self.graphs(layout)
        else:
            hidden = self.model.base_model(**layout.inputs).last_hidden_state[0]
        hidden = hidden.index_select(0, nodes.to(hidden.device))  # a model may be spread over several GPUs
        self.computed_tokens += len(tree)
        self._windows_seen.update(window for window, _ in layout.masks)
        if self.score is not None:
            return self._rewards(hidden)
        config = self.model.config.get_text_config()
        softcap = getattr(config, "final_logit_softcapping", None)
        return target_log_probs(self.model.get_output_embeddings(), hidden, targets, config.vocab_size, softcap)

    def _padded(self, sequences: list[Sequence]) -> Tensor:
        def padded(rows: list[list[Any]]) -> Tensor:
            return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(self.device)

        ids, trained = padded([s.input_ids for s in sequences]), padded([s.trained[1:] for s in sequences])
        mask = padded([[1] * len(s.input_ids) for s in sequences])
        inputs = {"input_ids": ids[:, :-1], "attention_mask": mask[:, :-1], "use_cache": False}
        self.computed_tokens += trained.numel()
        if self.score is not None:
            return self._rewards(self.model.base_model(**inputs).last_hidden_state.to(self.device)[trained])
        return pick(self.model(**inputs).logits[trained], ids[:, 1:][trained])

    def _rewards(self, hidden: Tensor) -> Tensor:
        assert self.score is not None
        rewards: Tensor = self.score(hidden.to(self.score.weight.dtype))
        return rewards[:, 0].float()
