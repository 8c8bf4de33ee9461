"""The processes that train together, and how they share a model: whole copies (DDP) or shards (FSDP2)."""

import contextlib
import math
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from tunelathe.errors import TunelatheError
from tunelathe.train.distributed.loading import Unread
from tunelathe.train.scorer import Scorer

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    """Among the processes of this machine."""

    def total(self, values: Tensor) -> Tensor:
        """The sum over all processes, on the CPU."""
        if self.size > 1:
            values = values.to(self.device, copy=True)
            dist.all_reduce(values)
        return values.cpu()

    def gathered(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def anyone(self, *votes: bool) -> list[bool]:
        return [bool(count) for count in self.total(torch.tensor(votes, dtype=torch.int32))]

    def wait_for_all(self) -> None:
        self.total(torch.zeros(1))

    def least(self, value: int) -> int:
        each = torch.zeros(self.size, dtype=torch.int64)
        each[self.rank] = value
        return int(self.total(each).min())


def shard(scorer: Scorer, world: World, unread: Unread) -> None:
    """Shard a model with FSDP2, one layer at a time, and read this process's rows of each."""
    mesh = init_device_mesh(world.device.type, (world.size,))
    # Weights that are kept in float32 are gathered and used in bfloat16, and their gradients summed in float32.
    mixed = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    policy = mixed if scorer.autocast else MixedPrecisionPolicy()
    for module in (*scorer.blocks, scorer):
        values = {name: unread.pop(weight) for name, weight in module.named_parameters() if weight in unread}
        for weight in map(module.get_parameter, values):
            weight.data = torch.empty(weight.shape, dtype=weight.dtype, device=world.device)
        fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        for name, value in values.items():
            weight = module.get_parameter(name)
            local(weight).copy_(value[rows_of(weight)])


def require_sharded(scorer: Scorer) -> None:
    """Fail unless every parameter is sharded.

    An optimizer that was given a layer's gathered copy would silently leave the layer as it is.
    """
    if not all(isinstance(parameter, DTensor) for parameter in scorer.parameters()):
        raise TunelatheError("FSDP left some of the model unsharded. Upgrade torch, or set train.sharding: ddp.")


def replicate(scorer: Scorer) -> torch.nn.Module:
    return DistributedDataParallel(scorer, broadcast_buffers=False, init_sync=False)  # the seed makes the copies equal


def accumulating(module: torch.nn.Module, *, last: bool) -> contextlib.AbstractContextManager[object]:
    """Hold back DDP's exchange of gradients until a step's last micro-batch."""
    return module.no_sync() if isinstance(module, DistributedDataParallel) and not last else contextlib.nullcontext()


def whole(tensor: Tensor) -> Tensor:
    """Gather a sharded tensor. Every process must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    """This process's part of a tensor, in place."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def rows_of(tensor: Tensor) -> slice:
    """Which of a tensor's rows this process holds."""
    if not isinstance(tensor, DTensor):
        return slice(0, len(tensor))
    start = tensor.device_mesh.get_local_rank() * math.ceil(len(tensor) / tensor.device_mesh.size())
    return slice(start, start + len(local(tensor)))
