"""Real servers and workers on loopback."""

import os
import socket
import sys
from pathlib import Path

import pytest

from harness.process import Process

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("THINWIRE_BUILD") or ROOT / "build").resolve()
BIN = BUILD / "bin"
LIBRARY = BUILD / "lib" / "libthinwire.so"
PACKAGE_ENV = {"PYTHONPATH": ROOT / "python", "THINWIRE_LIBRARY": LIBRARY, "OMP_NUM_THREADS": 1}
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

# Whatever launched the tests must not configure the programs under test.
LAUNCHER_PREFIXES = ("THINWIRE_", "SLURM_", "LOCAL_", "RANK", "WORLD_SIZE", "JOB_COMPLETION_")


class Server(Process):
    @property
    def address(self):
        """HOST:PORT, once it listens."""
        return self.wait_for(r"listening on (\S+)\n")[1]


def addresses(servers):
    """The value of --servers, for a list of servers or of addresses."""
    return ",".join(s if isinstance(s, str) else s.address for s in servers)


class Cluster:
    """Starts processes, and kills those that are left when it is closed.

    Flags may be of any type. `env` adds to the environment; other keywords go to Popen.
    """

    def __init__(self, folder):
        self.folder = folder
        self.processes = []
        self._sockets = []

    def start(self, *command, env=None, kind=Process, **popen):
        """Starts any command. The built programs come first on its PATH."""
        full_env = {k: v for k, v in os.environ.items() if not k.startswith(LAUNCHER_PREFIXES)}
        full_env["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        full_env |= {name: str(value) for name, value in (env or {}).items()}
        process = kind(command, full_env, self.folder / str(len(self.processes)), **popen)
        self.processes.append(process)
        return process

    def python(self, *arguments, env=None, **options):
        """Starts Python with the checkout's thinwire package and the built library."""
        return self.start(sys.executable, *arguments, env=PACKAGE_ENV | (env or {}), **options)

    def server(self, *flags, listen="127.0.0.1:0", **options):
        """Starts thinwire-server. Reading its `address` waits until it is ready."""
        command = [BIN / "thinwire-server", "--listen", listen, *flags]
        return self.start(*command, kind=Server, **options)

    def servers(self, count, *flags, **options):
        return [self.server(*flags, **options) for _ in range(count)]

    def worker(self, servers, *flags, rank=0, world_size=1, **options):
        """Starts thinwire-worker --json."""
        place = ["--servers", addresses(servers), "--rank", rank, "--world-size", world_size]
        return self.start(BIN / "thinwire-worker", "--json", *place, *flags, **options)

    def workers(self, servers, count, *flags, **options):
        return [
            self.worker(servers, *flags, rank=rank, world_size=count, **options)
            for rank in range(count)
        ]

    def train(self, *flags, workers=2, shards=1, **options):
        """Runs a job to its end on new servers, and returns each worker's result."""
        running = self.workers(self.servers(shards), workers, *flags, **options)
        return [worker.result() for worker in running]

    def unshare(self, *kinds):
        """Words that run a command as root of new namespaces. Skips the test if there are none."""
        words = ["unshare", *kinds, *(["--map-root-user"] if os.geteuid() else [])]
        probe = self.start(*words, "true")
        if probe.wait() != 0:
            pytest.skip(f"this system gives no private namespaces: {probe.stderr.strip()}")
        return words

    def unused_address(self):
        """An address that refuses connections until a server is told to listen on it."""
        # Bound but not listening: no other test is given the port, yet a server can take it.
        holder = socket.socket()
        self._sockets.append(holder)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{holder.getsockname()[1]}"

    def close(self):
        """Prints every process's output, which pytest shows if the test failed."""
        for process in self.processes:
            print(process)
            process.kill()
        for holder in self._sockets:
            holder.close()
