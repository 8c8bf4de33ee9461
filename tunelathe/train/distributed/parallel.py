"""The processes that train together, and how they share a model: whole copies (DDP) or shards (FSDP2)."""

import contextlib
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from tunelathe.errors import TunelatheError
from tunelathe.train.scorer import Scorer


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    def total(self, values: Tensor) -> Tensor:
        """The sum over all processes, on the CPU."""
        if self.size > 1:
            values = values.to(self.device, copy=True)
            dist.all_reduce(values)
        return values.cpu()

    def anyone(self, *votes: bool) -> list[bool]:
        return [bool(count) for count in self.total(torch.tensor(votes, dtype=torch.int32))]

    def least(self, value: int) -> int:
        each = torch.zeros(self.size, dtype=torch.int64)
        each[self.rank] = value
        return int(self.total(each).min())


def shard(scorer: Scorer, world: World) -> None:
    """Shard a model with FSDP2, moving each layer to the device as it goes, so the whole model is never there."""
    mesh = init_device_mesh(world.device.type, (world.size,))
    for module in (*scorer.blocks, scorer):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)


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


def shaped_like(tensor: Tensor, model: Tensor) -> Tensor:
    """This process's part of a whole tensor."""
    if isinstance(model, DTensor):
        return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)
    return tensor.to(model.device)
