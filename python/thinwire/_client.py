"""The C client, one method per function, over torch tensors."""

import array
import ctypes
import os
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from thinwire import _native, _waiting
from thinwire._loans import Loans
from thinwire._memory import Allocator
from thinwire._native import Error

# In the order of tw_dtype.
PARAMETER_TYPES = (torch.float32, torch.bfloat16, torch.float16)
BUFFER_TYPES = (
    *PARAMETER_TYPES,
    *(torch.float64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)


class Place(NamedTuple):
    """A worker's place in its job. A world size of 0 leaves all four to the launcher."""

    rank: int = 0
    world_size: int = 0
    local_rank: int = 0
    local_size: int = 0


class LocalSteps(NamedTuple):
    """The fields of tw_options that make a client a site."""

    local_steps: int = 0
    delay: int = 0
    sites: int = 0
    keep_on_gpu: bool = False
    site_weight: float = 0
    site_name: str | None = None
    slice: int = 0
    slice_count: int = 0


def _text(value: str | None) -> bytes | None:
    if value is None:
        return None
    if not isinstance(value, str) or "\0" in value:
        raise Error(f"expected text with no NUL in it, got {value!r}")
    return value.encode(errors="surrogateescape")


def _address(tensor: torch.Tensor, what: str, device: torch.device) -> int:
    if tensor.device != device or not tensor.is_contiguous():
        raise Error(f"{what} must be contiguous and on {device}")
    return tensor.data_ptr()


def _destroy(handle: int | None, *_in_use: object) -> None:
    """Holds on to the allocator and the gradients, which the library uses until this returns."""
    _native.library().tw_client_destroy(handle)


class Client:
    """One worker. The keywords are the fields of tw_options, and None is a field's default.

    It keeps alive the tensors that the library points to. One thread at a time may use it.
    """

    def __init__(
        self,
        *,
        servers: str | None = None,
        job: str | None = None,
        optimizer: str | None = None,
        compression: str | None = None,
        reply: str | None = None,
        device: torch.device | str = "cpu",
        token: str | None = None,
        rank: int = 0,
        world_size: int = 0,
        local_rank: int = 0,
        local_size: int = 0,
        min_workers: int | None = None,
        threads: int | None = None,
        grace: float | None = None,
        timeout: float | None = None,
        max_grad_norm: float | None = None,
        resume: bool | Literal["require"] = False,
        deadline: float | None = None,
        overlap: bool = False,
        check_edits: bool = False,
        sync_steps: int | None = None,
        local_steps: LocalSteps | None = None,
    ) -> None:
        if sync_steps is not None and not (isinstance(sync_steps, int) and 0 <= sync_steps < 2**31):
            raise Error(f"sync_steps is {sync_steps!r}; it must be a count of steps, from 0")
        if isinstance(resume, str) and resume != "require":
            raise Error(f'resume is {resume!r}; it must be True, False or "require"')
        self.device = torch.device(device)
        self.in_step = False  # between begin_step() and finish_step()
        self.in_job = True  # until it fails, finishes or is destroyed
        self._library = _native.library()
        self._pid = os.getpid()
        self._loans = Loans()
        self._borrowed: list[object] = []
        self._handle = ctypes.c_void_p()
        self._overlap = overlap
        self._in_flight = False
        self._is_site = bool(local_steps and local_steps.local_steps)
        self._samples = 0.0
        self._last_means: dict[str, float] = {}
        self._may_have_grown = False
        start_step = re.search(r"start_step=(\d+)", compression or "")
        self._start_step = int(start_step[1]) if start_step else 0
        allocator = Allocator(self.device)
        site = local_steps or LocalSteps()
        options = _native.Options(
            **{**site._asdict(), "site_name": _text(site.site_name)},
            servers=_text(servers),
            job=_text(job),
            optimizer=_text(optimizer),
            compression=_text(compression),
            reply=_text(reply),
            device=_text(str(self.device)),
            token=_text(token),
            rank=rank,
            world_size=world_size,
            local_rank=local_rank,
            local_size=local_size,
            min_workers=min_workers or 0,
            threads=threads or 0,
            grace_s=grace or 0,
            timeout_s=timeout or 0,
            max_grad_norm=max_grad_norm or 0,
            resume=bool(resume),
            must_resume=resume == "require",
            deadline_s=deadline or 0,
            allocate=allocator.allocate,
            release=allocator.release,
            overlap=bool(overlap),
            check_edits=check_edits,
            sync_steps=0 if sync_steps is None else sync_steps or _native.NO_SYNC_STEPS,
        )
        failure = _native.Failure()
        self._library.tw_client_create(options, self._handle, failure)
        _native.check(failure)
        self._last_stats = _native.Stats()
        self._last_tensor_stats: list[tuple[str, _native.TensorStats]] = []
        self._first_world_size: int = self.stats()["world_size"]
        self._destroy = weakref.finalize(
            self, _destroy, self._handle.value, allocator, self._borrowed
        )
        self._destroy.atexit = False
        _waiting.start()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that owns the client."""
        return os.getpid() != self._pid

    def _check_usable(self) -> None:
        if not self._handle:
            raise Error("this worker has been closed")
        if self.is_inherited:
            raise Error("a worker cannot be used in a forked child")

    def _call(self, function: Callable[..., int], *arguments: Any) -> None:
        self._check_usable()
        failure = _native.Failure()
        if function(self._handle, *arguments, failure) != _native.OK:
            _native.check(failure)

    def _use_current_stream(self) -> None:
        self._check_usable()
        if self.device.type == "cuda":
            stream = torch.cuda.current_stream(self.device)
            self._library.tw_client_use_stream(self._handle, stream.cuda_stream)

    def _wait_for(self, function: Callable[..., int], *arguments: Any) -> None:
        """Makes a call that may use the network or the device, or wait for a step in flight."""
        self._use_current_stream()
        for number, address in self._loans.take_moves():
            self._call(self._library.tw_tensor_move, number, address)
        self._in_flight = False
        failure = _native.Failure()

        def call() -> None:
            if function(self._handle, *arguments, failure) == _native.OK:
                failure.status = _native.OK

        try:
            _waiting.run(call, self.interrupt)
        finally:
            self.in_job &= failure.status in (_native.OK, _native.INVALID)
        _native.check(failure)

    def _call_between_steps(self, function: Callable[..., int], *arguments: Any) -> None:
        """A quick call, unless it has to wait for a step in flight."""
        (self._wait_for if self._in_flight else self._call)(function, *arguments)

    def interrupt(self) -> None:
        """Makes the running wait fail, and all later ones. Any thread may call it."""
        self._library.tw_client_interrupt(self._handle)

    def destroy(self) -> None:
        """Frees the client. Unless it has finished, the job sees a worker that died."""
        if self._handle and not self.is_inherited:
            self.stats()
            self.tensor_stats()
            self.means()
            self.interrupt()
            self.in_job, self._handle = False, ctypes.c_void_p()
            # A signal handler may get here during a call, so this takes its turn behind that.
            _waiting.run(self._destroy, self.interrupt)
            self._loans = Loans()

    def add_tensor(
        self,
        name: str,
        tensor: torch.Tensor,
        *,
        aliases: Sequence[str] = (),
        group: int = 0,
        buffer: bool = False,
        uncompressed: bool = False,
        embedding: bool = False,
        with_data: bool = True,
    ) -> int:
        """Returns the tensor's number. A reduce-only job needs no data, only shape and type."""
        if tensor.dtype not in (BUFFER_TYPES if buffer else PARAMETER_TYPES):
            raise Error(f"{name} is {tensor.dtype}; parameters are float32, bfloat16 or float16")
        declared = _native.Tensor(
            name=_text(name),
            aliases=(ctypes.c_char_p * len(aliases))(*map(_text, aliases)),
            alias_count=len(aliases),
            data=_address(tensor, name, self.device) if with_data else None,
            shape=(ctypes.c_uint64 * tensor.dim())(*tensor.shape),
            dim_count=tensor.dim(),
            dtype=BUFFER_TYPES.index(tensor.dtype),
            group=group,
            flags=buffer * _native.TENSOR_BUFFER
            | uncompressed * _native.TENSOR_UNCOMPRESSED
            | embedding * _native.TENSOR_EMBEDDING,
        )
        self._call_between_steps(self._library.tw_tensor_add, declared)
        return self._loans.add(name, tensor, with_data)

    def move_tensor(self, number: int, tensor: torch.Tensor) -> None:
        """`tensor` has the shape and type that were declared."""
        address = _address(tensor, f"tensor {number}", self.device)
        self._call(self._library.tw_tensor_move, number, address)
        self._loans.replace(number, tensor)

    def set_option(self, group: int, option: str, value: float) -> None:
        self._call(self._library.tw_group_set, group, option.encode(), value)

    def join(self) -> None:
        self._may_have_grown = True
        self._wait_for(self._library.tw_client_join)

    def step(
        self, grads: Sequence[torch.Tensor | None], loss_scale: float = 1, abstain: bool = False
    ) -> None:
        """Takes one gradient or None per tensor, each of its tensor's shape and type."""
        addresses = [0 if g is None else _address(g, "a gradient", self.device) for g in grads]
        self.step_at(addresses, loss_scale, abstain)

    def step_at(
        self,
        addresses: list[int],
        loss_scale: float = 1,
        abstain: bool = False,
        overflowed: bool = False,
        defers: bool = False,
    ) -> None:
        """As step(), with the gradients' addresses, or 0."""
        self._make_room()
        pointers = array.array("Q", addresses)
        step = _native.Step(
            grads=pointers.buffer_info()[0],
            grad_count=len(pointers),
            loss_scale=loss_scale,
            abstain=abstain,
            samples=self._take_samples(),
            overflowed=overflowed,
            defers=defers,
        )
        self._wait_for(self._library.tw_client_step, step)
        self._in_flight = self._overlap

    def set_samples(self, count: float) -> None:
        """Says how many samples the next step's gradient is the mean of; 0 for an empty batch."""
        if self._is_site:
            raise Error("a site takes no samples: give its batch size as its weight")
        if self.in_step:
            raise Error("a step has begun: give its samples before the backward pass")
        if not (count == 0 or 1e-6 <= count <= 1e12):
            raise Error(f"a gradient of {count} samples; it must be 0, or from 1e-6 to 1e12")
        self._samples = float(count) or _native.NO_SAMPLES

    def _take_samples(self) -> float:
        samples, self._samples = self._samples, 0.0
        return samples

    def average(self, name: str, value: float, weight: float = 1) -> None:
        """Gives a number to the next step that begins, for means(). It never waits."""
        self._call(self._library.tw_client_average, _text(name), value, weight)

    def means(self) -> dict[str, float]:
        """The last mean that has landed for each name. They outlast the client."""
        if self._handle:
            means = (_native.Mean * _native.MAX_NUMBERS)()
            count = self._library.tw_client_means(self._handle, means, len(means))
            self._last_means = {mean.name.decode(): mean.value for mean in means[:count]}
        return dict(self._last_means)

    def _make_room(self) -> None:
        # These steps allocate for good, and would split up the blocks that activations return to.
        if self._may_have_grown or 0 < self._start_step == self.next_step():
            torch.cuda.empty_cache()
            self._may_have_grown = False

    def begin_step(self) -> None:
        self._make_room()
        self._wait_for(
            self._library.tw_client_begin_step, _native.Step(samples=self._take_samples())
        )
        self.in_step = True

    def add_gradients(
        self, numbers: "array.array[int]", addresses: "array.array[int]", owner: object
    ) -> None:
        """Both lists are of type "Q". The gradients' `owner` is kept until finish_step()."""
        self._use_current_stream()
        self._borrowed.append(owner)
        lists = (numbers.buffer_info()[0], addresses.buffer_info()[0])
        self._call(self._library.tw_client_add_gradients, *lists, len(numbers))

    def finish_step(self) -> None:
        self.in_step = False
        self._wait_for(self._library.tw_client_finish_step)
        self._borrowed.clear()
        self._in_flight = self._overlap

    def local_step_is_due(self) -> bool:
        self._check_usable()
        return bool(self._library.tw_client_local_step_is_due(self._handle))

    def count_local_step(self) -> None:
        self._call(self._library.tw_client_local_step, _native.LocalStep(hold=True))

    def local_step(self) -> list[int]:
        """Returns, for each tensor, whether it has changed."""
        changed = (ctypes.c_uint8 * len(self._loans.tensors))()
        step = _native.LocalStep(changed=ctypes.addressof(changed))
        self._wait_for(self._library.tw_client_local_step, step)
        return list(changed)

    def flush(self) -> None:
        self._wait_for(self._library.tw_client_flush)

    def upload(self) -> None:
        self._wait_for(self._library.tw_client_upload)

    def finish(self) -> None:
        self._wait_for(self._library.tw_client_finish)
        self.in_job = False

    def finish_at_exit(self) -> None:
        """Leaves the client to the library, which sees the exit status once Python has ended."""
        self._wait_for(self._library.tw_client_finish_at_exit)
        self._destroy.detach()
        self._loans.keep_for_good()

    def has_edits(self) -> bool:
        found = ctypes.c_bool()
        self._wait_for(self._library.tw_client_has_edits, found)
        return found.value

    def tensor_stats(self) -> dict[str, dict[str, Any]]:
        """The fields of tw_tensor_stats, by name. They outlast the client."""
        found = (_native.TensorStats * len(self._loans.names))()
        if count := self._library.tw_client_tensor_stats(self._handle, found, len(found)):
            self._last_tensor_stats = list(zip(self._loans.names, found[:count], strict=False))
        return {
            name: {"bytes": own.bytes, "rank": own.rank, "bits": own.bits, "missed": own.missed}
            for name, own in self._last_tensor_stats
        }

    def stats(self) -> dict[str, Any]:
        """The fields of tw_stats. They outlast the client."""
        self._library.tw_client_stats(self._handle, self._last_stats)
        return {field[0]: getattr(self._last_stats, field[0]) for field in _native.Stats._fields_}

    def next_step(self) -> int:
        self._library.tw_client_stats(self._handle, self._last_stats)
        return int(self._last_stats.step)

    def place(self) -> Place:
        stats = self.stats() | {"world_size": self._first_world_size}
        return Place(*(stats[name] for name in Place._fields))

    def describe_state(self, number: int) -> tuple[int, list[str]]:
        """The steps that a parameter has taken, and the keys of its arrays."""
        info = _native.StateInfo()
        self._wait_for(self._library.tw_state_describe, number, info)
        return info.steps, [key.decode() for key in info.keys[: info.key_count]]

    def read_state(self, number: int, key: str) -> torch.Tensor:
        """A copy on the CPU, in float32."""
        self._check_usable()
        values = torch.empty(self._loans.tensors[number].shape, dtype=torch.float32, device="cpu")
        if values.numel() > 0:
            self._wait_for(self._library.tw_state_read, number, _text(key), values.data_ptr())
        return values

    def reset_state(self, number: int, steps: int) -> None:
        self._wait_for(self._library.tw_state_reset, number, steps)

    def write_state(self, number: int, key: str, values: torch.Tensor) -> None:
        self._check_usable()
        if values.shape != self._loans.tensors[number].shape:
            raise Error(f"{key} of tensor {number} has the wrong shape, {list(values.shape)}")
        values = values.detach().to_dense().to("cpu", torch.float32).contiguous()
        if values.numel() > 0:
            self._wait_for(self._library.tw_state_write, number, _text(key), values.data_ptr())

    def save_compressor(self) -> torch.Tensor:
        sizes: list[int] = []
        measure = self._library.tw_compressor_bytes
        _waiting.run(lambda: sizes.append(measure(self._handle)), self.interrupt)
        saved = torch.empty(sizes[0], dtype=torch.uint8, device="cpu")
        self._wait_for(self._library.tw_compressor_save, saved.data_ptr(), sizes[0])
        return saved

    def load_compressor(self, saved: torch.Tensor) -> None:
        if not isinstance(saved, torch.Tensor) or saved.dtype != torch.uint8:
            raise Error("the compressor's state must be the uint8 tensor that was saved")
        saved = saved.cpu().contiguous()
        self._wait_for(self._library.tw_compressor_load, saved.data_ptr(), saved.numel())
