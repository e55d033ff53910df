"""register_hook: DDP and the optimizer stay, and the servers only average the gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch._C._distributed_c10d import GradBucket

from thinwire import _compression, _model, _waiting
from thinwire._compression import PowerSGD
from thinwire._job import DEFAULT_TIMEOUT_S, Job
from thinwire._native import Error


class _Layout:
    """Where each gradient lies in one of DDP's buckets."""

    def __init__(self, buffer: torch.Tensor, parameters: list[torch.Tensor]) -> None:
        self.buffer = buffer
        self.key = self.key_of(buffer, parameters)
        self.gradients: dict[torch.Tensor, torch.Tensor] = {}
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        pieces = torch.split(buffer.view(-1), [parameter.numel() for parameter in parameters])
        for parameter, flat in zip(parameters, pieces, strict=True):
            # DDP lays a gradient out like its parameter, if that has no gaps.
            strides = torch.empty_like(parameter, device="meta").stride()
            if strides == parameter.stride():
                view = flat.as_strided(parameter.shape, strides)
            else:
                view = flat.view(parameter.shape)
            self.gradients[parameter] = gradient = view.to(parameter.dtype).contiguous()
            if gradient is not view:
                self.copies.append((view, gradient))

    @staticmethod
    def key_of(buffer: torch.Tensor, parameters: list[torch.Tensor]) -> list[int]:
        return [buffer.data_ptr(), *map(id, parameters)]


class Handle:
    """What register_hook() returns."""

    def __init__(
        self,
        ddp: nn.parallel.DistributedDataParallel,
        compression: PowerSGD | None,
        **options: Any,
    ) -> None:
        text = _compression.to_text(compression)
        names = _model.tensor_names(ddp)
        uncompressed = _compression.excluded(compression, names)
        # Compression would fill every row of a sparse gradient.
        uncompressed |= {
            module.weight
            for module in ddp.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        }
        parameters = [tensor for tensor in names if tensor.requires_grad]
        device = _model.device_of(parameters)

        self._job = Job(
            self,
            optimizer="none",
            compression=text,
            device=device,
            group=ddp.process_group,
            **options,
        )
        self._client = self._job.client
        self._devices: list[int | str | torch.device] = []
        if device.type == "cuda":
            self._devices.append(device)
            _waiting.watch_for_ctrl_c()
        self._layouts: dict[int, _Layout] = {}
        self._held: list[tuple[_Layout, bool, torch.futures.Future[torch.Tensor]]] = []
        self._addresses = [0] * len(parameters)
        with self._job.closed_on_failure():
            self._numbers = {
                p: self._client.add_tensor(
                    names[p][0], p, uncompressed=p in uncompressed, with_data=False
                )
                for p in parameters
            }
            self._client.join()
            ddp.register_comm_hook(self, Handle._take_bucket)

    def _take_bucket(self, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        """Holds the buckets back until the last, so that all travel in one exchange."""
        index, buffer, parameters = bucket.index(), bucket.buffer(), bucket.parameters()
        if index == 0:
            self._held.clear()
        sparse = buffer.is_sparse
        if sparse:
            buffer = buffer.to_dense()
        layout = self._layouts.get(index)
        # DDP rebuilds its buckets after the first step.
        if layout is None or layout.key != _Layout.key_of(buffer, parameters):
            layout = self._layouts[index] = _Layout(buffer, parameters)
            for parameter, gradient in layout.gradients.items():
                # DDP still has room for a parameter that was frozen after it was made.
                if parameter in self._numbers:
                    self._addresses[self._numbers[parameter]] = gradient.data_ptr()

        future: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=self._devices)
        self._held.append((layout, sparse, future))
        if bucket.is_last():
            for stale in [number for number in self._layouts if number > index]:
                del self._layouts[stale]
            self._exchange()
        return future

    def _exchange(self) -> None:
        copies = [pair for layout, _, _ in self._held for pair in layout.copies]
        for view, gradient in copies:
            gradient.copy_(view)
        self._client.step_at(self._addresses)
        for view, gradient in copies:
            view.copy_(gradient)
        overflowed = self.stats()["abstainers"] > 0
        for layout, sparse, future in self._held:
            if overflowed:
                # As under DDP, every worker's GradScaler must see it.
                layout.buffer.fill_(math.inf)
            future.set_result(layout.buffer.to_sparse(1) if sparse else layout.buffer)

    def stats(self) -> dict[str, Any]:
        """As DistributedOptimizer.stats()."""
        return self._client.stats()

    def state_dict(self) -> dict[str, Any]:
        """The step, the warm start and this worker's error buffers. Needs no other worker."""
        return {"compressor": self._client.save_compressor()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Every worker calls it. One that is given another's state starts with no error."""
        self._client.load_compressor(state_dict["compressor"])

    def close(self) -> None:
        """Tells the job that this worker is done. A normal exit of the interpreter does too."""
        self._job.close()


def register_hook(
    ddp_model: nn.Module,
    *,
    compression: PowerSGD | None = _compression.DEFAULT,
    servers: str | Sequence[str] | None = None,
    job: str | None = None,
    timeout: float = DEFAULT_TIMEOUT_S,
) -> Handle:
    """Makes DDP average its gradients through thinwire. Every worker calls it.

    The mean is in `.grad` when backward() returns, so any optimizer works. The keywords are those
    of DistributedOptimizer.
    """
    ddp = getattr(ddp_model, "_orig_mod", ddp_model)
    if not isinstance(ddp, nn.parallel.DistributedDataParallel):
        raise Error(
            f"register_hook needs a DistributedDataParallel model, not {type(ddp).__name__}; "
            "without DDP, use thinwire.DistributedOptimizer"
        )
    if getattr(ddp, "skip_all_reduce_unused_params", False):
        raise Error("register_hook needs every bucket: turn skip_all_reduce_unused_params off")
    return Handle(ddp, compression, servers=servers, job=job, timeout=timeout)
