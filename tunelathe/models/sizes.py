"""A model's tensors as size estimates see them."""

import math
from typing import NamedTuple


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    role: str
    """`embedding`, `head` (absent when it is tied to that), `linear` or `other`."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


def elements(weights: list[Weight], *roles: str) -> int:
    return sum(weight.elements for weight in weights if not roles or weight.role in roles)
