"""Everything that training must remember, and its files. They do not depend on how many processes wrote them."""

import dataclasses
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from tunelathe.files import link_or_copy, read_json, replacing, write_json
from tunelathe.train.distributed.parallel import World, shaped_like, whole
from tunelathe.train.rows import Rows

_BEST = "best.safetensors"


@dataclass
class History:
    losses: list[float] = field(default_factory=list)
    evaluations: list[dict[str, float]] = field(default_factory=list)
    tokens: int = 0
    computed_tokens: int = 0
    train_seconds: float = 0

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
        self._splits, self._world, self._best = splits, world, scratch / _BEST

    def weights(self) -> dict[str, Tensor]:
        return self._gathered(dict(self.parameters))

    def remember_as_best(self) -> None:
        if weights := self.weights():
            with replacing(self._best) as partial:
                save_file(weights, partial)

    def best_weights(self) -> dict[str, Tensor]:
        return load_file(self._best) if self._world.rank == 0 else {}

    def save(self, optimizer: torch.optim.Optimizer, folder: Path) -> None:
        tensors: dict[str, Tensor] = {f"reference/{name}": rows.reference for name, rows in self._splits.items()}
        for name, parameter in self.parameters.items():
            tensors[f"weight/{name}"] = parameter
            tensors |= {f"{kind}/{name}": value for kind, value in optimizer.state.get(parameter, {}).items()}
        if gathered := self._gathered(tensors):
            folder.mkdir(parents=True)
            save_file(gathered, folder / "state.safetensors")
            write_json(folder / "history.json", dataclasses.asdict(self.history))
            if self._best.exists():
                link_or_copy(self._best, folder / _BEST)

    @torch.no_grad()
    def load(self, optimizer: torch.optim.Optimizer, folder: Path) -> None:
        self.history = History(**read_json(folder / "history.json"))
        with safe_open(folder / "state.safetensors", "pt") as file:
            stored = set(file.keys())
            for name, rows in self._splits.items():
                rows.reference.copy_(file.get_tensor(f"reference/{name}"))
            for name, parameter in self.parameters.items():
                parameter.copy_(shaped_like(file.get_tensor(f"weight/{name}"), parameter))
                if f"step/{name}" in stored:
                    moments = {kind: file.get_tensor(f"{kind}/{name}").clone() for kind in ("exp_avg", "exp_avg_sq")}
                    optimizer.state[parameter] = {
                        kind: shaped_like(value, parameter) for kind, value in moments.items()
                    }
                    optimizer.state[parameter]["step"] = file.get_tensor(f"step/{name}").to(parameter.device, copy=True)
        if (folder / _BEST).exists() and self._world.rank == 0:
            shutil.copyfile(folder / _BEST, self._best)

    def _gathered(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Tensors gathered on the first process's CPU. The others get nothing, but must still take part."""
        gathered = {}
        for name, tensor in tensors.items():
            value = whole(tensor.detach())
            if self._world.rank == 0:
                gathered[name] = value.cpu().contiguous()
        return gathered
