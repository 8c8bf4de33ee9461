"""The layer that turns an embedding into each label's logit: how it starts, its loss, and each tag's threshold."""

import math
import warnings

import numpy as np
import torch
from torch import Tensor, nn

from tunelathe.models.classifier import Dense

_LEAST_SCALE = 10
_INVERSE_PENALTY = 20
_MOST_REGRESSED_LABELS = 1000
_FEWEST_ROWS_FOR_A_THRESHOLD = 20
_THRESHOLDS = sorted(np.linspace(-4, 4, 33).tolist(), key=abs)
"""The logits that are tried. A tie goes to the one nearest 0."""


class CosineHead(nn.Module):
    """Scores an embedding by its angle to each label's direction, which starts as the mean of that label's rows.

    So the first step is already a fair classifier, and no random head pulls the encoder away from what it knows.
    """

    def __init__(self, embeddings: Tensor, targets: Tensor, *, are_tags: bool) -> None:
        super().__init__()
        self._scale = max(_LEAST_SCALE, 2 * math.log(targets.shape[1]))
        has = targets.float()
        means = (has.T @ embeddings) / has.sum(0)[:, None]
        self.directions = nn.Parameter(nn.functional.normalize(means, dim=-1))
        self.bias = nn.Parameter(torch.zeros(targets.shape[1]))
        if are_tags:  # halfway between the rows that have a tag and those that do not
            logits = self(embeddings).detach()
            sides = [(logits * side).sum(0) / side.sum(0).clamp(min=1) for side in (has, 1 - has)]
            self.bias.data = -(sides[0] + sides[1]) / 2

    def forward(self, embeddings: Tensor) -> Tensor:
        return nn.functional.linear(embeddings, self._weight, self.bias)

    @property
    def _weight(self) -> Tensor:
        return self._scale * nn.functional.normalize(self.directions, dim=-1)

    def as_dense(self) -> Dense:
        return Dense(self._weight.detach().cpu(), self.bias.detach().cpu().clone())


def linear_head(embeddings: Tensor, targets: Tensor, *, are_tags: bool) -> Dense:
    """A logistic regression, for a frozen encoder. With too many labels for that, it is each label's mean."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    if targets.shape[1] > _MOST_REGRESSED_LABELS:
        return CosineHead(embeddings, targets, are_tags=are_tags).as_dense()
    weights, biases = [], []
    for answers in targets.T if are_tags else [targets.int().argmax(1)]:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fitted = LogisticRegression(C=_INVERSE_PENALTY, max_iter=300).fit(embeddings.numpy(), answers.numpy())
        weights += fitted.coef_.tolist()
        biases += fitted.intercept_.tolist()
    if len(weights) < targets.shape[1]:  # of two labels, it scores only the second
        weights.insert(0, [0.0] * embeddings.shape[1])
        biases.insert(0, 0.0)
    return Dense(torch.tensor(weights), torch.tensor(biases))


def row_losses(logits: Tensor, targets: Tensor, *, are_tags: bool) -> Tensor:
    """Cross entropy. For tags it is ZLPR (Su et al. 2022), which the many absent tags of a row do not swamp."""
    if not are_tags:
        return nn.functional.cross_entropy(logits, targets.float(), reduction="none")
    absent = logits.masked_fill(targets, -torch.inf)
    present = (-logits).masked_fill(~targets, -torch.inf)
    absent_loss, present_loss = (nn.functional.pad(side, (1, 0)).logsumexp(1) for side in (absent, present))
    return absent_loss + present_loss


def tag_thresholds(logits: Tensor, targets: Tensor) -> Tensor:
    """The logit above which each tag has its best F1. Tags with too few rows to tell get the best for all."""
    tried = torch.tensor(_THRESHOLDS)
    right = torch.stack([((logits > threshold) & targets).sum(0) for threshold in tried])
    counted = torch.stack([(logits > threshold).sum(0) for threshold in tried]) + targets.sum(0)
    shared = tried[(right.sum(1) / counted.sum(1).clamp(min=1)).argmax()]
    own = tried[(right / counted.clamp(min=1)).argmax(0)]
    return torch.where(targets.sum(0) >= _FEWEST_ROWS_FOR_A_THRESHOLD, own, shared)
