"""What the Python package adds to a step, beside the time inside tw_client_step().

One worker and one server on loopback, so that no network or slow peer flatters the share.
Prints Markdown.
"""

import argparse
import contextlib
import functools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

ROOT = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("THINWIRE_BUILD") or ROOT / "build")
os.environ["THINWIRE_LIBRARY"] = str(BUILD / "lib" / "libthinwire.so")
sys.path.insert(0, str(ROOT / "python"))

import thinwire  # noqa: E402
from thinwire import _native  # noqa: E402
from thinwire._hook import Handle  # noqa: E402

LAYERS = 25  # of 12 tensors each
WIDTHS = (64, 256, 384)
WARM_UP_STEPS = 5


class Clock:
    """Adds up the time spent in the functions that it wraps."""

    def __init__(self) -> None:
        self._total_s = 0.0

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function, updated=())
        def timed(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            self._total_s += time.perf_counter() - start
            return result

        return timed

    def take_ms(self) -> float:
        total_s, self._total_s = self._total_s, 0.0
        return 1000 * total_s


@contextlib.contextmanager
def server() -> Iterator[str]:
    command = [str(BUILD / "bin" / "thinwire-server"), "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        try:
            yield process.stdout.readline().decode().split()[-1]
        finally:
            process.terminate()


def measure(width: int, with_hook: bool, steps: int, inside: Clock) -> str:
    """One row of the table: medians over whole training steps, with their passes and a schedule."""
    layers = [nn.TransformerEncoderLayer(width, 4, 4 * width) for _ in range(LAYERS)]
    model: nn.Module = nn.Sequential(*layers)
    whole = Clock()
    with server() as address:
        if with_hook:
            model = nn.parallel.DistributedDataParallel(model)
            with mock.patch.object(Handle, "_take_bucket", whole.wrap(Handle._take_bucket)):
                close = thinwire.register_hook(model, servers=address).close
            after_backward = model.zero_grad
        else:
            inner = torch.optim.AdamW(model.parameters())
            opt = thinwire.DistributedOptimizer(inner, model, servers=address)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.99)
            close, step = opt.close, whole.wrap(opt.step)

            def after_backward(set_to_none: bool = True) -> None:
                step()
                scheduler.step()
                model.zero_grad(set_to_none)

        samples = []
        for _ in range(WARM_UP_STEPS + steps):
            model(torch.randn(4, 1, width)).pow(3).mean().backward()
            after_backward()
            library_ms = inside.take_ms()
            samples.append((library_ms, whole.take_ms() - library_ms))
        close()

    library_ms, python_ms = map(statistics.median, zip(*samples[WARM_UP_STEPS:], strict=True))
    sizes = [parameter.numel() for parameter in model.parameters()]
    return (
        f"| `{'register_hook' if with_hook else 'DistributedOptimizer'}` | {len(sizes)} "
        f"| {sum(sizes) / 1e6:.1f} M | {library_ms:.1f} ms | {python_ms:.2f} ms "
        f"| {python_ms / library_ms:.1%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the Python package's share of a step.")
    parser.add_argument("--steps", type=int, default=40, help="timed steps per row")
    steps = parser.parse_args().steps

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = torch.distributed.HashStore()  # type: ignore[attr-defined]
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    inside, library = Clock(), _native.library()
    print("| Interface | Tensors | Parameters | In the library | In Python | Python adds |")
    print("|---|---:|---:|---:|---:|---:|")
    with mock.patch.object(library, "tw_client_step", inside.wrap(library.tw_client_step)):
        for with_hook in (False, True):
            for width in WIDTHS:
                print(measure(width, with_hook, steps, inside), flush=True)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
