"""What --state-dir costs a step, and how soon training goes on after a server is killed.

Prints Markdown. The state goes under --dir, whose disk is the one that is measured.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("THINWIRE_BUILD") or ROOT / "build")
MODEL = "mlp:2048,2048"
# Each of a step's two rounds is answered only once it is on the disk.
SYNCS_PER_STEP = 2
PATIENCE_S = 600


class Programs(contextlib.ExitStack):
    """Starts the built programs, and kills those that are left at the end."""

    def start(self, name: str, *flags: object) -> "subprocess.Popen[str]":
        command = [str(word) for word in (BUILD / "bin" / name, *flags)]
        child = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.callback(child.kill)
        return child

    def server(self, *flags: object) -> "tuple[subprocess.Popen[str], str]":
        child = self.start("thinwire-server", "--quiet", *flags)
        assert child.stdout
        return child, child.stdout.readline().split()[-1]

    def worker(self, address: str, steps: int) -> "subprocess.Popen[str]":
        flags = ["--servers", address, "--model", MODEL, "--steps", steps, "--device", "cpu"]
        return self.start("thinwire-worker", "--json", "--rank", 0, "--world-size", 1, *flags)


def train(steps: int, *server_flags: object) -> dict[str, float]:
    with Programs() as programs:
        _, address = programs.server("--listen", "127.0.0.1:0", *server_flags)
        result: dict[str, float] = json.loads(programs.worker(address, steps).communicate()[0])
        return result


def disk_ms(folder: Path, step_bytes: float, step_ms: float) -> float:
    """The mean time to append and sync a step's replies, at the pace of a real job."""
    piece, steps, total = os.urandom(int(step_bytes) // SYNCS_PER_STEP), 40, 0.0
    with (folder / "probe").open("wb", buffering=0) as file:
        for _ in range(steps * SYNCS_PER_STEP):
            time.sleep(step_ms / 1000 / SYNCS_PER_STEP)
            start = time.perf_counter()
            file.write(piece)
            os.fdatasync(file.fileno())
            total += time.perf_counter() - start
    return 1000 * total / steps


def measure_cost(folder: Path, steps: int) -> tuple[float, float, float]:
    """Milliseconds a step: in memory, durable, and of the disk alone."""
    plain = train(steps)
    durable = train(steps, "--state-dir", folder / "cost")
    disk = disk_ms(folder, durable["received_bytes_per_step"], durable["step_ms"])
    return plain["step_ms"], durable["step_ms"], disk


def wait_until(condition: Callable[[], bool], period_s: float) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit("the job did not get to where it should")
        time.sleep(period_s)


def step_at(address: str) -> int:
    command = [str(BUILD / "bin" / "thinwire"), "status", "--json", "--servers", address]
    return int(json.loads(subprocess.check_output(command))["servers"][0]["jobs"][0]["step"])


def measure_restart(folder: Path) -> tuple[float, int]:
    """Seconds from starting a killed server until a whole new step is done, and steps replayed.

    The journal is longest just before a snapshot replaces it. The first is taken early, so the
    server is killed halfway through the second.
    """
    state = folder / "restart"

    def size_of(pattern: str) -> int:
        with contextlib.suppress(FileNotFoundError):
            return max((path.stat().st_size for path in state.glob(pattern)), default=0)
        return 0

    with Programs() as programs:
        server, address = programs.server("--listen", "127.0.0.1:0", "--state-dir", state)
        programs.worker(address, 10**9)
        wait_until(lambda: 0 < size_of("*/snapshot-0*") <= 2 * size_of("*/snapshot-draft"), 0.005)
        server.kill()
        server.wait()
        # After the two turns that create the job, each turn is a step.
        first_step = min(int(path.name.split("-")[1]) for path in state.glob("*/journal-0*")) - 2

        start = time.perf_counter()
        programs.server("--listen", address, "--state-dir", state)
        recovered = step_at(address)
        wait_until(lambda: step_at(address) >= recovered + 2, 0.03)
        return time.perf_counter() - start, recovered - first_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=BUILD, help="default: the build folder")
    parser.add_argument("--steps", type=int, default=400, help="enough to take snapshots")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    costs, restarts = [], []
    for _ in range(options.repeats):
        with tempfile.TemporaryDirectory(dir=options.dir) as folder:
            costs.append(measure_cost(Path(folder), options.steps))
            restarts.append(measure_restart(Path(folder)))

    plain, durable, disk = (statistics.median(column) for column in zip(*costs, strict=True))
    beyond = sorted(100 * (d - s - p) / p for p, d, s in costs)
    seconds, replayed = max(restarts)
    print(f"`{MODEL}`, one worker and one server; {options.repeats} runs of {options.steps} steps.")
    print("\n| | Measured | Target |\n|---|---|---|")
    print(f"| Step with no state directory (median) | {plain:.1f} ms | |")
    print(f"| Step with one | {durable:.1f} ms | |")
    print(f"| The disk alone: a step's bytes in {SYNCS_PER_STEP} syncs | {disk:.1f} ms | |")
    print(
        f"| Cost beyond the disk's | {statistics.median(beyond):+.1f}% "
        f"({beyond[0]:+.1f}% to {beyond[-1]:+.1f}%) | under 10% |"
    )
    print(
        f"| From restart to a whole new step (slowest) | {seconds:.2f} s, "
        f"replaying {replayed} steps | 3 s |"
    )


if __name__ == "__main__":
    main()
