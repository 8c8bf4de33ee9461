"""Everything that training must remember, and its files.

Each process of a sharded model writes its own rows, so nothing is gathered. Any number of processes can read them.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from tunelathe.files import link_or_copy, read_json, replacing, write_json
from tunelathe.models.tensor_files import FLOAT_NAMES, Slot, read_slots, read_tensor, write_tensors
from tunelathe.train.distributed.parallel import World, local, rows_of
from tunelathe.train.rows import Rows

HISTORY = "history.json"


@dataclass
class History:
    losses: list[float] = field(default_factory=list)
    evaluations: list[dict[str, float]] = field(default_factory=list)
    tokens: int = 0
    computed_tokens: int = 0
    train_seconds: float = 0
    rewards: list[dict[str, Any]] = field(default_factory=list)
    """With rewards: what came of each step's groups."""
    samples: list[dict[str, Any]] = field(default_factory=list)
    """And some of their replies."""
    cpu_dtype: str | None = None
    """What it computes in, if it runs on a CPU."""

    @property
    def step(self) -> int:
        return len(self.losses)

    @property
    def since_best(self) -> int:
        """Evaluations since the one with the lowest loss."""
        losses = [evaluation["loss"] for evaluation in self.evaluations]
        return len(losses) - 1 - losses.index(min(losses)) if losses else 0


class State:
    def __init__(self, module: torch.nn.Module, splits: dict[str, Rows], world: World, scratch: Path) -> None:
        self.parameters = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        self.history = History()
        self.is_sharded = any(isinstance(parameter, DTensor) for parameter in self.parameters.values())
        self._splits, self._world = splits, world
        self._writes = self.is_sharded or world.rank == 0
        self._suffix = f"-{world.rank:05d}.safetensors" if self.is_sharded else ".safetensors"
        self._best = scratch / f"best{self._suffix}"

    def remember_as_best(self) -> None:
        self._write_best(lambda name: local(self.parameters[name]))

    def return_to_best(self) -> None:
        for name, parameter in self.parameters.items() if self._writes else ():
            local(parameter).copy_(read_tensor(self._best, name))

    def save(self, optimizer: torch.optim.Optimizer, folder: Path) -> None:
        """Write this process's part of a checkpoint into `folder`, and return when every process has."""
        tensors: dict[str, Tensor] = {f"reference/{name}": rows.reference for name, rows in self._splits.items()}
        for name, parameter in self.parameters.items():
            tensors[f"weight/{name}"] = parameter
            tensors |= {f"{kind}/{name}": value for kind, value in optimizer.state.get(parameter, {}).items()}
        folder.mkdir(parents=True, exist_ok=True)
        if self._writes:
            own = {name: local(t) for name, t in tensors.items() if isinstance(t, DTensor) or self._world.rank == 0}
            _write(folder / f"state{self._suffix}", own, own.__getitem__)
            if self._best.exists():
                link_or_copy(self._best, folder / self._best.name)
        if self._world.rank == 0:
            write_json(folder / HISTORY, dataclasses.asdict(self.history))
        self._world.wait_for_all()

    def load(self, optimizer: torch.optim.Optimizer, folder: Path) -> None:
        """Take this process's rows from a checkpoint, however many processes wrote it."""
        self.history = History(**read_json(folder / HISTORY))
        state, best = _Parts(folder, "state"), _Parts(folder, "best")
        for name, rows in self._splits.items():
            rows.reference.copy_(state.read(f"reference/{name}"))
        for name, parameter in self.parameters.items():
            local(parameter).copy_(state.read(f"weight/{name}", parameter))
            if f"step/{name}" in state.files:
                moments = {kind: torch.zeros_like(parameter) for kind in ("exp_avg", "exp_avg_sq")}
                for kind, moment in moments.items():
                    local(moment).copy_(state.read(f"{kind}/{name}", parameter))
                optimizer.state[parameter] = moments | {
                    "step": state.read(f"step/{name}").to(parameter.device, copy=True)
                }
        if best.files:
            self._write_best(lambda name: best.read(name, self.parameters[name]))

    def _write_best(self, make: Callable[[str], Tensor]) -> None:
        if self._writes:
            with replacing(self._best) as partial:
                _write(partial, {name: local(parameter) for name, parameter in self.parameters.items()}, make)


def _write(path: Path, like: dict[str, Tensor], make: Callable[[str], Tensor]) -> None:
    slots = {name: Slot(tuple(tensor.shape), FLOAT_NAMES[tensor.dtype]) for name, tensor in like.items()}
    write_tensors(path, slots, lambda name: make(name).cpu())


class _Parts:
    """Tensors whose rows lie in order in several files, one from each process that wrote them."""

    def __init__(self, folder: Path, stem: str) -> None:
        self.files: dict[str, list[tuple[Path, Slot]]] = {}
        for path in sorted(folder.glob(f"{stem}*.safetensors")):
            for name, slot in read_slots(path).items():
                self.files.setdefault(name, []).append((path, slot))

    def read(self, name: str, like: Tensor | None = None) -> Tensor:
        """The rows that this process holds of `like`, or a tensor that is never sharded."""
        if like is None or not like.ndim:
            return read_tensor(self.files[name][0][0], name)
        wanted, start, parts = rows_of(like), 0, [local(like)[:0].cpu()]
        for path, slot in self.files[name]:
            if wanted.start < start + slot.shape[0] and start < wanted.stop:
                parts.append(read_tensor(path, name)[max(0, wanted.start - start) : wanted.stop - start])
            start += slot.shape[0]
        return torch.cat(parts)
