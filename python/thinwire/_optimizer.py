"""DistributedOptimizer: the servers run the optimizer."""

import contextlib
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from operator import is_
from typing import Any, Literal, NoReturn, overload

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.distributed.tensor import DTensor

from thinwire import _compression, _dcp, _model
from thinwire._client import BUFFER_TYPES, PARAMETER_TYPES
from thinwire._compression import Compression
from thinwire._job import DEFAULT_TIMEOUT_S, Job, Membership
from thinwire._native import Error
from thinwire._optimizer_spec import spec_for
from thinwire._schedulers import Schedulers
from thinwire._state import State
from thinwire._surroundings import Surroundings
from thinwire._tensors import Tensors


def _state_of_wrapper(
    wrapper: "weakref.ref[DistributedOptimizer]", *_: Any
) -> dict[str, Any] | None:
    """The wrapped optimizer has no state left to save."""
    optimizer = wrapper()
    return optimizer.state_dict() if optimizer and optimizer._client.in_job else None


class DistributedOptimizer(Membership, torch.optim.Optimizer):
    """Averages the gradients of a job's workers in step(), and takes `optimizer`'s step.

    Every worker constructs one. On return the model holds the job's weights, which for a new job
    are rank 0's. It needs neither DDP nor a process group.

    Args:
        optimizer: SGD, Adam, AdamW, Adagrad, Adadelta, Adamax, RMSprop or Rprop. Its groups are
            shared and its state is taken over; do not step it any more.
        model: Its parameters and persistent buffers are kept equal on all workers.
        compression: None sends gradients whole.
        reply: With "dense" the servers send back weights, and workers keep no optimizer state.
        max_grad_norm: Clip the mean gradient to this norm.
        overlap: Exchange each step beside the next one's arithmetic. The model then holds a
            forecast of the job's weights, until flush() or close().
        sync_steps: With overlap, the job's first steps, which wait for their exchange. The
            default is 100.
        servers: "host:port,host:port" or a list. The default is THINWIRE_SERVERS.
        job: The job's name. The default is THINWIRE_JOB, else "default".
        resume: Join the job if it is already under way. With "require", fail unless it is.
        min_workers: Go on while this many are left. The default is all.
        grace: Seconds to wait for a lost worker before going on without it.
        deadline: With min_workers, seconds to wait for a worker that is alive but late.
        timeout: Seconds without progress before a wait fails.
    """

    __module__ = "thinwire"

    # GradScaler then calls step() after an overflow too, so that the others are not left waiting.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: nn.Module,
        *,
        compression: Compression | None = _compression.DEFAULT,
        reply: Literal["factors", "dense"] = "factors",
        max_grad_norm: float | None = None,
        overlap: bool = False,
        sync_steps: int | None = None,
        servers: str | Sequence[str] | None = None,
        job: str | None = None,
        resume: bool | Literal["require"] = False,
        min_workers: int | None = None,
        grace: float = 10,
        deadline: float | None = None,
        timeout: float = DEFAULT_TIMEOUT_S,
    ) -> None:
        self._spec = spec_for(optimizer)
        self._optimizer = optimizer
        self._model = _model.unwrap(model)
        self._compression = compression
        self._overlap = overlap
        self._is_ahead = False
        self._is_elastic = bool(resume or min_workers)
        # Sets up the hooks, as __init__ would, but leaves the groups with `optimizer`.
        super().__setstate__({"defaults": optimizer.defaults})
        if any(isinstance(p, DTensor) for group in self.param_groups for p in group["params"]):
            raise Error("the model is sharded: use thinwire.attach(optimizer, model)")
        self._surroundings = Surroundings(optimizer, model)

        self._job = Job(
            self,
            optimizer=self._spec.name,
            compression=_compression.to_text(compression),
            reply=reply,
            device=_model.device_of(p for group in self.param_groups for p in group["params"]),
            max_grad_norm=max_grad_norm,
            overlap=overlap,
            check_edits=True,
            sync_steps=sync_steps,
            servers=servers,
            job=job,
            resume=resume,
            min_workers=min_workers,
            grace=grace,
            deadline=deadline,
            timeout=timeout,
        )
        self._client = self._job.client
        self._tensors = Tensors(self._client)
        self._state = State(self._client, self._spec, optimizer, self._tensors.parameters)
        self._library_groups: dict[torch.Tensor, int] = {}
        # For each of param_groups: its parameters, the library's groups, and their options.
        self._grouped: list[list[torch.Tensor]] = []
        self._members: list[set[int]] = []
        self._options: list[dict[str, float]] = []
        self._split: list[tuple[int, int, str]] = []
        with self._job.closed_on_failure():
            self._declare()
            if self.global_step == 0 and optimizer.state:
                self._state.replace(optimizer.state)
            if self._job.client.stats()["rank"] == 0:
                self._report()
        optimizer.state.clear()
        self._take_hooks()
        self._schedulers = Schedulers(optimizer, self.global_step)
        self._surroundings.watch(self._client, self._tensors.parameters, max_grad_norm is not None)

    def _report(self) -> None:
        entries = map(self._tensors.parameters.__getitem__, self._state.parameters())
        trained = {entry.name: entry.tensor for entry in entries if entry.tensor.requires_grad}
        self._job.report.start(trained, self._compression, self._excluded)

    def _take_hooks(self) -> None:
        """The wrapped optimizer's hooks fire for this one."""
        inner = self._optimizer
        self._optimizer_step_pre_hooks = inner._optimizer_step_pre_hooks
        self._optimizer_step_post_hooks = inner._optimizer_step_post_hooks
        for kind in (
            "state_dict_pre",
            "state_dict_post",
            "load_state_dict_pre",
            "load_state_dict_post",
        ):
            name = f"_optimizer_{kind}_hooks"
            setattr(self, name, getattr(inner, name))
            setattr(inner, name, OrderedDict())
        inner.register_state_dict_post_hook(functools.partial(_state_of_wrapper, weakref.ref(self)))

    # ---- Tensors and groups ----

    def _add_parameters(self, names: dict[torch.Tensor, list[str]]) -> None:
        self._excluded = _compression.excluded(self._compression, names)
        embeddings = _model.embeddings_of(self._model)
        homes = {p: i for i, group in enumerate(self.param_groups) for p in group["params"]}
        taken = {entry.name for entry in self._tensors.parameters.values()}
        first = max(self._library_groups.values(), default=-1) + 1
        numbers: dict[int | str, int] = {}
        for tensor, (name, *_) in names.items():
            # A tensor cannot change its group in the job. So one that no group has yet gets a
            # group of its own, which can follow whichever it is added to later.
            spare = isinstance(tensor, nn.Parameter) and tensor.dtype in PARAMETER_TYPES
            spare = spare and tensor.device == self._client.device and name not in taken
            if tensor not in self._library_groups and (tensor in homes or spare):
                group = numbers.setdefault(homes.get(tensor, name), first + len(numbers))
                flags = {
                    "uncompressed": tensor in self._excluded,
                    "embedding": tensor in embeddings,
                }
                self._tensors.add_parameter(names[tensor], tensor, group, **flags)
                self._library_groups[tensor] = group

    def _declare(self, with_parameters: bool = True) -> None:
        """Adds to the job what is new in the model and in the groups."""
        names = _model.tensor_names(self._model)
        self._tensors.check_names(names)
        for number, group in enumerate(self.param_groups):
            self._spec.options(group)
            for index, parameter in enumerate(group["params"]):
                names.setdefault(parameter, [f"param_groups.{number}.{index}"])
        if with_parameters:
            self._add_parameters(names)
        buffers = {
            tensor: names[tensor]
            for tensor in self._model.buffers()
            if tensor in names and tensor not in self._library_groups
            if tensor.dtype in BUFFER_TYPES and tensor.layout == torch.strided
        }
        self._tensors.add_buffers(self._model, buffers)
        self._tensors.watch_loads(self._model)
        self._structure = _model.Structure(self._model)

        groups = self._grouped = [list(group["params"]) for group in self.param_groups]
        self._members = [{self._library_groups[p] for p in group} for group in groups]
        self._options = [{} for _ in groups]
        owners: dict[int, int] = {}
        self._split = [
            (owner, number, self._tensors.parameters[parameter].name)
            for number, group in enumerate(groups)
            for parameter in group
            if (owner := owners.setdefault(self._library_groups[parameter], number)) != number
        ]
        self._tensors.set_trained({parameter for group in groups for parameter in group})
        self._tensors.must_upload()
        with self._tensors.lent():
            if self._tensors.needs_upload:
                self._client.upload()
            self._client.join()
        self._tensors.needs_upload = False

    def _send_options(self) -> None:
        for group, members, sent in zip(
            self.param_groups, self._members, self._options, strict=True
        ):
            for option, value in self._spec.options(group).items():
                if sent.get(option) != value:
                    for member in members:
                        self._client.set_option(member, option, value)
                    sent[option] = value
        for first, second, name in self._split:
            if self._options[first] != self._options[second]:
                raise Error(
                    f"groups {first} and {second} differ in their options, but {name} joined the "
                    "job in one group with parameters of the other: make the groups before wrapping"
                )

    def _notice_groups(self) -> None:
        """The groups can also be edited, or grow through the wrapped optimizer."""
        groups = [group["params"] for group in self.param_groups]
        if list(map(len, groups)) != list(map(len, self._grouped)) or not all(
            all(map(is_, now, was)) for now, was in zip(groups, self._grouped, strict=True)
        ):
            self._declare()

    def _take_edits(self) -> None:
        self._notice_groups()
        # As under DDP, new buffers are shared, and new parameters that no group has are not.
        if self._structure.has_changed():
            self._declare(with_parameters=False)
        self._state.take_edits()
        if any(self._optimizer.state.values()):
            loaded = dict(self._optimizer.state)
            self._optimizer.state.clear()
            self._state.assign({p: state for p, state in loaded.items() if state})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch.optim. Every worker calls it, between the same two steps."""
        self._optimizer.add_param_group(param_group)
        try:
            self._declare()
        except Error:
            self.param_groups.pop()
            self._grouped = []
            raise

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._optimizer.param_groups = groups

    # ---- Training ----

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @_disable_dynamo
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Takes one step of the job. A worker whose gradient is not finite abstains from it."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        scale = getattr(self, "grad_scale", None)
        overflowed = bool(getattr(self, "found_inf", False))
        self._surroundings.before_step()
        self._take_edits()
        if self._tensors.must_upload():
            self.upload()
        defers = self._schedulers.before_step()
        self._send_options()
        step = self.global_step
        with self._tensors.lent():
            addresses, _gradients = self._tensors.gradients()
            loss_scale = 1 if scale is None else float(scale)
            self._client.step_at(addresses, loss_scale, overflowed=overflowed, defers=defers)
        self._is_ahead = self._overlap
        self._count_for_schedulers(step, overflowed)
        # A scheduler that was made before wrapping looks for this.
        self._optimizer._opt_called = True  # type: ignore[attr-defined]
        return loss

    def _count_for_schedulers(self, step_before: int, overflowed: bool) -> None:
        """As under DDP, a script may skip the step in which all workers overflowed. Not if workers
        come and go, since those could not know of it."""
        is_skipped = False
        if overflowed and self._schedulers and not self._is_elastic:
            self.flush()
            is_skipped = self._job.client.stats()["contributors"] == 0
        self._schedulers.after_step(self.global_step - step_before - is_skipped, overflowed)

    def set_samples(self, count: float) -> None:
        """Weighs the next step's gradient by the samples that it is the mean of, which may be 0.
        In any step, all workers call it or none does."""
        self._client.set_samples(count)

    def upload(self) -> None:
        """Makes rank 0's weights, buffers and optimizer state the job's. Every worker calls it."""
        self._state.take_edits()
        self._tensors.needs_upload = True
        with self._tensors.lent():
            self._client.upload()
        self._tensors.needs_upload = False

    def flush(self) -> None:
        """With overlap: waits for the step in flight, and gives the model the job's weights."""
        if self._overlap and self._tensors.must_upload():
            self.upload()
        if self._overlap:
            with self._tensors.lent():
                self._client.flush()
        self._is_ahead = False

    @property
    def global_step(self) -> int:
        """The steps that the job has been given. It jumps when this worker catches up."""
        return self._client.next_step()

    def close(self) -> None:
        """Tells the job that this worker is done. A normal exit of the interpreter does too."""
        # With overlap this gives the model the job's weights, unless it has been given others.
        with self._tensors.copied() if self._overlap else contextlib.nullcontext():
            self._job.close()
        self._is_ahead = False

    # ---- Checkpoints ----

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[torch.Tensor, dict[str, Any]]:
        self._notice_groups()
        view: Any = _dcp.View(self._state, self._client) if _dcp.is_calling() else None
        return self._state if view is None else view

    @state.setter
    def state(self, states: Mapping[torch.Tensor, dict[str, Any]]) -> None:
        self._state.replace(states)

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's state_dict(), plus "thinwire". Needs no other worker."""
        with self._state.detached():
            saved = super().state_dict()
        if _dcp.is_calling():
            if self._is_ahead:
                raise Error("with overlap, call flush() before torch.distributed.checkpoint saves")
            return saved
        own = {"compressor": self._client.save_compressor(), "masters": self._state.masters()}
        return {**saved, "thinwire": own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads our state or a plain optimizer's. Every worker calls it; rank 0's counts."""
        saved = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            saved = pre_hook(self, saved) or saved
        self._notice_groups()
        groups = self.param_groups
        # The state bypasses PyTorch, which would round it to each parameter's type.
        self._optimizer.load_state_dict({"state": {}, "param_groups": saved["param_groups"]})
        try:
            self._load(_dcp.to_own_form(saved, self._client))
        except Error:
            self.param_groups = groups
            raise
        # The script loads its scheduler too, if it wants to.
        self._schedulers = Schedulers(self._optimizer, joined_at=0)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _load(self, saved: dict[str, Any]) -> None:
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        parameters = dict(zip(indices, self._state.parameters(), strict=True))
        own = saved.get("thinwire", {})
        states = {p: saved["state"].get(index, {}) for index, p in parameters.items()}
        masters = {parameters[index]: values for index, values in own.get("masters", {}).items()}
        for group in self.param_groups:
            self._spec.options(group)
        for parameter, state in states.items():
            self._state.check(parameter, {**state, "master": masters.get(parameter)})

        if "compressor" in own:
            # With overlap this can give the model the forecast that this worker had.
            with self._tensors.lent() if self._overlap else contextlib.nullcontext():
                self._client.load_compressor(own["compressor"])
        self._state.assign(states)
        for parameter, values in masters.items():
            self._state.assign_master(parameter, values)

    def __getstate__(self) -> NoReturn:
        raise Error("a DistributedOptimizer cannot be copied or pickled; save its state_dict()")
