"""The log-probability of every target in a micro-batch: over a prefix tree, or by the model's own forward pass."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from tunelathe.data.tokens import Sequence
from tunelathe.train.attention import IMPLEMENTATION, TreeLayout
from tunelathe.train.tree import build_tree

_LOGITS_PER_CHUNK = 2**25


@dataclass(frozen=True)
class Scored:
    log_probs: torch.Tensor
    """One for each target, in the order of the sequences given."""
    computed_tokens: int


Forward = Callable[[PreTrainedModel, list[Sequence]], Scored]


def tree_forward(model: PreTrainedModel, sequences: list[Sequence]) -> Scored:
    """Needs the model's attention to be set to `IMPLEMENTATION`."""
    tree = build_tree(sequences)
    tokens, depth, nodes, targets = (
        torch.from_numpy(array).to(model.device)
        for array in (tree.tokens, tree.depth, tree.target_node, tree.target_token)
    )
    hidden = model.base_model(
        input_ids=tokens[None], position_ids=depth[None], use_cache=False, tree_layout=TreeLayout(tree, model.device)
    ).last_hidden_state[0, nodes]
    rows = max(1, _LOGITS_PER_CHUNK // int(model.config.get_text_config().vocab_size))
    if len(targets) <= rows:
        return Scored(_log_probs(model, hidden, targets), len(tree))
    # Recomputed in the backward pass, so that only one chunk of logits exists at a time.
    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    return Scored(
        torch.cat([checkpoint(_log_probs, model, *chunk, use_reentrant=False) for chunk in chunks]), len(tree)
    )


def plain_forward(model: PreTrainedModel, sequences: list[Sequence]) -> Scored:
    """Each sequence alone through the model as it came: the yardstick for trees, and the fallback without them."""
    parts = []
    for sequence in sequences:
        ids = torch.tensor(sequence.input_ids, device=model.device)
        trained = torch.tensor(sequence.trained[1:], device=model.device)
        logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0, trained]
        parts.append(_pick(logits, ids[1:][trained]))
    return Scored(torch.cat(parts), sum(len(sequence.input_ids) - 1 for sequence in sequences))


def choose_forward(model: PreTrainedModel, probe: Sequence, notices: list[str]) -> Forward:
    """Use trees only if they give this model's own numbers, on rows that branch off `probe` and rows that do not."""
    ids = probe.input_ids[:48]
    half = len(ids) // 2
    rows = [ids, ids[:half] + ids[:half][::-1] + ids[:1], ids[::-1]]
    sequences = [Sequence(row, [False] + [True] * (len(row) - 1)) for row in rows]
    original = model.config._attn_implementation
    with torch.no_grad():
        model.set_attn_implementation("eager")  # the others pass over soft caps
        expected = plain_forward(model, sequences).log_probs
        try:
            model.set_attn_implementation(IMPLEMENTATION)
            difference = (tree_forward(model, sequences).log_probs - expected).abs().mean().item()
        except (TypeError, ValueError, KeyError, AttributeError, RuntimeError):
            difference = torch.inf
    usable = model.config._attn_implementation == IMPLEMENTATION
    if usable and difference < (1e-3 if model.dtype == torch.float32 else 0.1):
        return tree_forward
    model.set_attn_implementation(original or "eager")
    notices.append(f"{type(model).__name__} gives other numbers on prefix trees, so it trains row by row, more slowly.")
    return plain_forward


def _log_probs(model: PreTrainedModel, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    logits = model.get_output_embeddings()(hidden)
    if cap := getattr(model.config.get_text_config(), "final_logit_softcapping", None):
        logits = cap * torch.tanh(logits / cap)
    return _pick(logits, targets)


def _pick(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return -torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")
