"""attach: a job that trains by itself becomes one site of a larger one."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch._compile import _disable_dynamo

from thinwire import _compression, _model, _native
from thinwire._client import LocalSteps
from thinwire._compression import PowerSGD, Quantize
from thinwire._frozen import FrozenBase
from thinwire._job import DEFAULT_TIMEOUT_S, Job, Membership
from thinwire._native import Error
from thinwire._schedulers import Schedulers
from thinwire._site import Processes, SiteTensors

_DEFAULT_COMPRESSION = Quantize()


def _count(name: str, value: int | None, least: int) -> None:
    if value is not None and not (isinstance(value, int) and least <= value < 2**31):
        raise Error(f"{name} is {value!r}; it must be a whole number from {least}, or None")


def _nesterov(rate: float | None, momentum: float | None) -> str | None:
    if rate is None and momentum is None:
        return None
    rate = 0.7 if rate is None else rate
    momentum = 0.45 if momentum is None else momentum
    return f"sgd:lr={rate},momentum={momentum},nesterov={int(momentum > 0)}"


class Link(Membership):
    """What attach() returns. The processes of one site make each call together."""

    def __init__(
        self,
        optimizers: list[torch.optim.Optimizer],
        model: nn.Module,
        compression: PowerSGD | Quantize | None,
        local_steps: LocalSteps,
        frozen: bool,
        **options: Any,
    ) -> None:
        self._optimizers = optimizers
        self._processes = processes = Processes(model)
        trained = [p for opt in optimizers for group in opt.param_groups for p in group["params"]]
        plain = _model.unwrap(model)
        base = {n: p for n, p in plain.named_parameters() if not (frozen or p.requires_grad)}
        self._base = {p: name for name, p in base.items()}
        self._tensors = SiteTensors(plain, trained, processes, left_out=self._base)
        self._known = {*plain.parameters(), *trained}
        # Of a site with very many processes, only the first ones send.
        self._sends = processes.index < processes.slice_count
        if processes.is_group:
            local_steps = local_steps._replace(
                sites=local_steps.sites or 1,
                site_name=processes.shared_name(os.environ.get("THINWIRE_SITE")),
                slice=processes.index if self._sends else 0,
                slice_count=processes.slice_count,
            )
        self._job = Job(
            self,
            compression=_compression.to_text(compression),
            device=self._tensors.device,
            group=processes.group,
            local_steps=local_steps,
            **options,
        )
        self._client = self._job.client
        self._stepped: set[torch.optim.Optimizer] = set()
        self._has_unflushed_steps = False
        self._site = self._step = self._resets = 0
        with self._job.closed_on_failure():
            uncompressed = _compression.excluded(compression, _model.tensor_names(plain))
            self._tensors.declare(self._client, uncompressed, _model.embeddings_of(plain))
            self._together(self._client.join)
            if processes.index == 0:
                self._job.report.start(self._tensors.trained(), compression, uncompressed)
        self._frozen = FrozenBase(self._client, base)
        self._schedulers = {opt: Schedulers(opt, self._step) for opt in optimizers}
        self._hooks = [opt.register_step_pre_hook(self._before_step) for opt in optimizers]
        self._hooks += [opt.register_step_post_hook(self._after_step) for opt in optimizers]

    def _together(self, call: Callable[[], Sequence[int] | None]) -> None:
        """Makes a call that changes the tensors that it names, else all. One process's failure
        is every process's, and so is its reset."""
        changed: Sequence[int] | None = [0] * len(self._tensors)
        failure = None
        try:
            if self._sends:
                changed = call()
        except Error as error:
            failure = error
        stats = self._client.stats()
        was_reset, self._resets = stats["resets"] > self._resets, stats["resets"]
        own = [bool(failure), was_reset, stats["site"] * self._sends, stats["step"]]
        flags = [1] * len(self._tensors) if changed is None else changed
        failed, was_reset, site, step, *flags = self._processes.highest([*own, *flags])
        if failed:
            raise failure or Error("another process of this site has failed; its log says why")
        self._site, self._step = site, step
        self._tensors.take_back(flags)
        if was_reset:
            # Their state is no better than the weights were.
            for optimizer in self._optimizers:
                optimizer.state.clear()
            self._together(self._client.join)

    @_disable_dynamo
    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._check_parameters(optimizer)
        self._schedulers[optimizer].before_step()
        self._schedulers[optimizer].after_step()

    @_disable_dynamo
    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """A step is over once every optimizer has taken it, or one takes the next."""
        repeated = optimizer in self._stepped
        self._stepped.add(optimizer)
        if not repeated and len(self._stepped) < len(self._optimizers):
            return
        self._stepped.clear()
        self._has_unflushed_steps = True
        waits = self._sends and not self._client.local_step_is_due()
        if self._processes.highest([waits])[0]:
            self._step += 1
            if self._sends:
                self._client.count_local_step()
            return
        self._frozen.check()
        self._tensors.lend(self._client)
        self._together(self._client.local_step)

    def _check_parameters(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            if not self._known.issuperset(group["params"]):
                raise Error(
                    "the optimizer has a parameter that it did not have at attach(), and that "
                    "was not in the model; add all parameters first, frozen if need be"
                )
        if thawed := next((name for p, name in self._base.items() if p.requires_grad), None):
            raise Error(f"{thawed} was frozen at attach(), and is not in the job: give frozen=True")
        self._tensors.check_structure()

    @property
    def site(self) -> int:
        """A small number that no other running site has. Seed the data with it."""
        return self._site

    @property
    def global_step(self) -> int:
        """This site's optimizer steps, counted on from the job's when it joined."""
        return self._step

    def flush(self) -> None:
        """Sends what this site has not yet, and gives the model the job's weights."""
        if self._has_unflushed_steps:
            self._tensors.lend(self._client)
            self._together(self._client.flush)
            self._has_unflushed_steps = False

    def stats(self) -> dict[str, Any]:
        """The site's number and rounds, and this process's bytes; see docs/sites.md."""
        return {**super().stats(), "site": self._site, "step": self._step}

    def state_dict(self) -> dict[str, Any]:
        """This process's part of the site's state and of the job's. Needs no other site."""
        self._tensors.lend(self._client)
        return {"compressor": self._client.save_compressor() if self._sends else None}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Each process loads its own. If the job has taken no step, every site calls this."""
        self._tensors.lend(self._client)
        self._together(lambda: self._client.load_compressor(state_dict["compressor"]))
        self._has_unflushed_steps = True
        self._schedulers = {opt: Schedulers(opt, joined_at=0) for opt in self._optimizers}

    def close(self) -> None:
        """Flushes, and leaves the job. The optimizers then go on by themselves."""
        try:
            if self._hooks and self._client.in_job and not sys.exc_info()[1]:
                self.flush()
        finally:
            while self._hooks:
                self._hooks.pop().remove()
            self._job.close()


def attach(
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    model: nn.Module,
    *,
    compression: PowerSGD | Quantize | None = _DEFAULT_COMPRESSION,
    every: int | None = None,
    delay: int | None = None,
    sync_steps: int | None = None,
    sites: int | None = None,
    weight: float = 1,
    outer_lr: float | None = None,
    outer_momentum: float | None = None,
    host_memory: bool = True,
    frozen: bool = True,
    servers: str | Sequence[str] | None = None,
    job: str | None = None,
    grace: float = 10,
    timeout: float = DEFAULT_TIMEOUT_S,
) -> Link:
    """Makes this process, or its DDP or FSDP2 group, one site of a job. The loop stays as it is.

    On return the model holds the job's weights, which for a new job are site 0's.

    Args:
        optimizer: Any optimizer, or a list of those that make up one step.
        model: Wrapped in DDP or sharded, if it is going to be.
        compression: For how far the weights have moved. None sends that whole.
        every: Steps between two sendings of a tensor. The default follows the slowest link, and
            never waits. With a number, the sites wait for each other, and a run repeats exactly.
        delay: With `every`, the steps from a sending to its correction.
        sync_steps: The job's first steps, which the sites take in lockstep. The default is
            100 with `every`, and else none.
        sites: How many a new job waits for. The default is the launcher's world size if each
            process is a site, else 1.
        weight: What one of this site's steps counts for, such as its batch size.
        outer_lr, outer_momentum: With either, the servers take DiLoCo's Nesterov step in place
            of thinwire's own; the other is then 0.7 or 0.45. Every site gives the same.
        host_memory: Keep the shared weights and the error buffer off the GPU.
        frozen: False keeps frozen parameters out of the job. Every site then loads the same ones.
        servers, job, grace, timeout: As for DistributedOptimizer.
    """
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    for each in optimizers:
        if not isinstance(each, torch.optim.Optimizer) or type(each).__module__ == "thinwire":
            raise Error(f"attach() needs the site's own torch optimizer, not {type(each).__name__}")
    if not optimizers:
        raise Error("attach() needs an optimizer")
    _count("every", every, 1)
    _count("delay", delay, 0)
    _count("sites", sites, 1)
    if not weight > 0:
        raise Error(f"weight is {weight}; it must be positive")
    local_steps = LocalSteps(
        local_steps=every or _native.AUTO_STEPS,
        delay=0 if delay is None else delay or _native.NO_DELAY,
        sites=sites or 0,
        keep_on_gpu=not host_memory,
        site_weight=weight,
    )
    return Link(
        optimizers,
        model,
        compression,
        local_steps,
        frozen,
        optimizer=_nesterov(outer_lr, outer_momentum),
        sync_steps=sync_steps,
        servers=servers,
        job=job,
        grace=grace,
        timeout=timeout,
    )
