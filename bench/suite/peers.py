"""PyTorch's ways to train on several hosts with collectives."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from .trainer import Trainer, Worker
from .workloads import Matrices


def local(worker: Worker) -> Trainer:
    return Trainer(worker.model, worker.optimizer().step)


def ddp(worker: Worker) -> Trainer:
    return Trainer(worker.ddp(), worker.optimizer().step)


def ddp_fp16(worker: Worker) -> Trainer:
    model = worker.ddp()
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return Trainer(model, worker.optimizer().step)


def stock_powersgd(worker: Worker) -> Trainer:
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
    optimizer = worker.optimizer()
    if not isinstance(worker.model, Matrices):
        # On Gloo, the collectives of several buckets can cross.
        model = worker.ddp(one_bucket=True)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return Trainer(model, optimizer.step)

    # With no backward pass there is no DDP, so the hook is handed its bucket directly.
    worker.join_gloo()
    gradients = worker.model.gradients
    bucket: Any = SimpleNamespace(
        buffer=gradients.flatten, gradients=gradients.unbind, index=lambda: 0, is_last=lambda: True
    )

    def update() -> None:
        powerSGD_hook.powerSGD_hook(state, bucket).wait()
        optimizer.step()

    return Trainer(worker.model, update)


def _average(tensors: list[Tensor]) -> None:
    flat = torch.cat([tensor.flatten() for tensor in tensors]).div_(dist.get_world_size())
    dist.all_reduce(flat)
    for tensor, mean in zip(tensors, torch.split(flat, [t.numel() for t in tensors]), strict=True):
        tensor.copy_(mean.view_as(tensor))


def tuned_powersgd(worker: Worker, rank: int) -> Trainer:
    """The stock hook's algorithm without DDP: in place, and with two all-reduces."""
    worker.join_gloo()
    optimizer, generator = worker.optimizer(), torch.Generator().manual_seed(0)
    matrices: list[Any] = []
    others: list[Any] = []
    for weight in worker.model.parameters():
        halved = weight.dim() == 2 and 2 * rank * sum(weight.shape) < weight.numel()
        (matrices if halved else others).append(weight)
    errors = [torch.zeros_like(matrix) for matrix in matrices]
    # Both factors are kept transposed, which gives the faster products.
    rights = [torch.randn(rank, matrix.shape[1], generator=generator) for matrix in matrices]

    def update() -> None:
        lefts = [
            right @ error.add_(matrix.grad).T
            for matrix, error, right in zip(matrices, errors, rights, strict=True)
        ]
        _average(lefts + [other.grad for other in others])
        lefts = [torch.linalg.qr(left.T).Q.contiguous() for left in lefts]
        for left, error, right in zip(lefts, errors, rights, strict=True):
            torch.mm(left.T, error, out=right)
        _average(rights)
        for matrix, error, left, right in zip(matrices, errors, lefts, rights, strict=True):
            error.sub_(torch.mm(left, right, out=matrix.grad))
        optimizer.step()

    return Trainer(worker.model, update)
