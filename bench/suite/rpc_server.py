"""A parameter server on torch.distributed.rpc. It has the rank after the last worker's."""

import threading
import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed import rpc

from .trainer import Trainer, Worker


class _Server:
    instance: ClassVar["_Server"]

    def __init__(self, worker: Worker) -> None:
        self._weights = list(worker.model.parameters())
        self._optimizer = worker.optimizer()
        self._world_size = worker.world_size
        self._lock = threading.Lock()
        self._waiting: list[torch.futures.Future[list[Tensor]]] = []

    def add(self, gradients: list[Tensor]) -> torch.futures.Future[list[Tensor]]:
        """The answer is the new weights, once every worker's gradients are in."""
        answer: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        share = 1 / self._world_size
        with self._lock:
            for weight, gradient in zip(self._weights, gradients, strict=True):
                if weight.grad is None:
                    weight.grad = gradient.mul_(share)
                else:
                    weight.grad.add_(gradient, alpha=share)
            self._waiting.append(answer)
            if len(self._waiting) == self._world_size:
                self._optimizer.step()
                self._optimizer.zero_grad()
                while self._waiting:
                    self._waiting.pop().set_result([weight.detach() for weight in self._weights])
        return answer


@rpc.functions.async_execution  # type: ignore[untyped-decorator]
def _push(gradients: list[Tensor]) -> Any:
    return _Server.instance.add(gradients)


def _join(worker: Worker) -> None:
    # TCP only: TensorPipe would see one machine, and go around the link through shared memory.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=worker.rendezvous, rpc_timeout=300, _transports=["uv"], _channels=["basic"]
    )
    warnings.simplefilter("ignore")  # PyTorch has deprecated RPC, and each process would say so
    size = worker.world_size + 1
    rpc.init_rpc(f"rank{worker.rank}", None, worker.rank, size, options)  # type: ignore[no-untyped-call]


def train(worker: Worker) -> Trainer:
    if worker.rank == worker.world_size:
        _Server.instance = _Server(worker)
        _join(worker)
        threading.Event().wait()  # until its session ends it
    _join(worker)
    weights = list(worker.model.parameters())

    def update() -> None:
        fresh = rpc.rpc_sync(worker.world_size, _push, ([weight.grad for weight in weights],))
        for weight, values in zip(weights, fresh, strict=True):
            weight.data = values

    return Trainer(worker.model, update)
