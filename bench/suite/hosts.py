"""Hosts, each a network namespace and a core, and the shaped links between them.

None has a route to anywhere else.
"""

import contextlib
import ctypes
import itertools
import json
import os
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from .results import BIN, BUILD, OPEN, Link

DEVICE = "eth0"
libc = ctypes.CDLL(None, use_errno=True)

_CLONE_NEWNET = 0x40000000
_FRAME_BYTES = 1514
_SUBNET = "10.77.0"
_numbers = itertools.count()


class Tcp(NamedTuple):
    name: str
    algorithm: str  # as `ip route` takes it after congctl
    settings: dict[str, str]  # under /proc/sys/net/ipv4


# Spelled out, since a new namespace inherits most of these from the machine.
DEFAULT_TCP = Tcp(
    "Linux's defaults",
    "cubic",
    {"tcp_slow_start_after_idle": "1", "tcp_wmem": "4096 16384 4194304"},
)
WITHOUT_BBR = Tcp("Linux's defaults, without BBR", "lock cubic", DEFAULT_TCP.settings)
TUNED_TCP = Tcp(
    "Tuned as the log advises",
    "cubic",
    {
        "tcp_slow_start_after_idle": "0",
        "tcp_wmem": f"4096 16384 {2**26}",
        "tcp_rmem": f"4096 131072 {2**26}",
    },
)


class Failure(Exception):
    """A section cannot go on."""


def run(*command: object, text: str = "") -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, input=text, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        raise Failure(f"`{' '.join(words)}` ended with status {done.returncode}")
    return done.stdout


def start(cleanup: contextlib.ExitStack, *command: object) -> tuple[int, str]:
    """Starts a program that prints a line once it is ready. Returns its id and that line."""
    words = [str(word) for word in command]
    pipe = subprocess.PIPE
    child = cleanup.enter_context(subprocess.Popen(words, stdin=pipe, stdout=pipe, text=True))
    cleanup.callback(child.kill)
    assert child.stdout
    if not (line := child.stdout.readline()):
        raise Failure(f"`{' '.join(words)}` did not start")
    return child.pid, line


def processor_ms(pid: int) -> float:
    clock = ctypes.c_int()
    if libc.clock_getcpuclockid(pid, ctypes.byref(clock)) != 0:
        raise Failure(f"process {pid} is gone")
    return 1000 * time.clock_gettime(clock.value)


class Host(NamedTuple):
    namespace: str
    address: str
    core: int

    @property
    def prefix(self) -> list[object]:
        """Runs the command that follows on this host."""
        return ["ip", "netns", "exec", self.namespace, "taskset", "-c", self.core]

    def enter(self) -> None:
        """Moves the calling process here. It must have one thread."""
        with open(f"/run/netns/{self.namespace}") as namespace:
            if libc.setns(namespace.fileno(), _CLONE_NEWNET) != 0:
                raise OSError(ctypes.get_errno(), f"cannot enter {self.namespace}")
        os.sched_setaffinity(0, {self.core})

    def ip(self, *words: object) -> None:
        run("ip", "-n", self.namespace, *words)

    def start_shard(
        self,
        cleanup: contextlib.ExitStack,
        build: Path = BUILD,
        port: int = 0,
        state: Path | None = None,
    ) -> tuple[int, str]:
        """Returns the server's process id and address."""
        flags = ["--listen", f"{self.address}:{port}", "--insecure", "--quiet"]
        flags += ["--parent", str(os.getpid()), *(["--state-dir", str(state)] if state else [])]
        pid, line = start(cleanup, *self.prefix, build / "bin" / "thinwire-server", *flags)
        return pid, line.split()[-1]


class Network(contextlib.ExitStack):
    """The round trip is fixed. The rate can change, and starts open so that setting up is quick.

    Two hosts share one link. More have one each, to a router, and may have to share cores.
    """

    def __init__(
        self, round_trip_ms: int = 0, tcp: Tcp = DEFAULT_TCP, size: int = 2, tick_us: int = 0
    ) -> None:
        super().__init__()
        self._tick_us = tick_us  # see bench/delay.c
        name = f"thinwire-bench-{os.getpid()}-{next(_numbers)}"
        cores = itertools.cycle(sorted(os.sched_getaffinity(0)))
        self.hosts = [Host(f"{name}-{i}", f"{_SUBNET}.{i + 1}", next(cores)) for i in range(size)]
        self._router = Host(f"{name}-router", f"{_SUBNET}.254", next(cores))
        self._ends = [(host, DEVICE) for host in self.hosts]
        try:
            self._build(round_trip_ms, tcp)
        except BaseException:
            self.close()
            raise

    def _add(self, host: Host) -> None:
        run("ip", "netns", "add", host.namespace)
        self.callback(run, "ip", "netns", "delete", host.namespace)

    def _connect(self, near: Host, far: Host, far_device: str, delay_us: int) -> None:
        if delay_us:
            delay = [BIN / "bench-delay", DEVICE, "far", delay_us, self._tick_us]
            start(self, "ip", "netns", "exec", near.namespace, *delay)
        else:
            near.ip("link", "add", DEVICE, "type", "veth", "peer", "name", "far")
        near.ip("link", "set", "far", "netns", far.namespace, "name", far_device)
        for host, device in ((near, DEVICE), (far, far_device)):
            host.ip("link", "set", device, "addrgenmode", "none", "txqueuelen", 30_000)
            host.ip("address", "add", f"{host.address}/24", "dev", device)
            host.ip("link", "set", device, "up")

    def _connect_to_router(self, delay_us: int) -> None:
        self._add(self._router)
        for setting in ("ip_forward", "conf/default/proxy_arp"):
            run(*self._router.prefix, "tee", f"/proc/sys/net/ipv4/{setting}", text="1")
        for number, host in enumerate(self.hosts):
            port = f"port{number}"
            self._connect(host, self._router, port, delay_us)
            self._router.ip("route", "add", host.address, "dev", port)
            self._ends.append((self._router, port))

    def _build(self, round_trip_ms: int, tcp: Tcp) -> None:
        for host in self.hosts:
            self._add(host)
        if len(self.hosts) == 2:
            self._connect(self.hosts[0], self.hosts[1], DEVICE, 500 * round_trip_ms)
        else:
            self._connect_to_router(250 * round_trip_ms)

        for host in self.hosts:
            host.ip("link", "set", "lo", "up")
            # A namespace may not make every algorithm its default, but a route may name any.
            host.ip(
                "route",
                "replace",
                f"{_SUBNET}.0/24",
                "dev",
                DEVICE,
                "congctl",
                *tcp.algorithm.split(),
            )
            for name, value in tcp.settings.items():
                run(*host.prefix, "tee", f"/proc/sys/net/ipv4/{name}", text=value)
            # The shaper releases packets on any core. Receiving on one keeps them in order.
            mask = f"{1 << host.core % 32:x}" + ",00000000" * (host.core // 32)
            run(*host.prefix, "tee", f"/sys/class/net/{DEVICE}/queues/rx-0/rps_cpus", text=mask)
        self.shape(OPEN)

    def shape(self, link: Link, only: Host | None = None) -> None:
        """With a router, `only` picks the one host whose link changes."""
        # An idle link sends one burst for free, which flatters small messages: keep it to 1 ms.
        # But the shaper drops a packet that is larger than the burst.
        burst = max(link.mbit * 125, 2 * _FRAME_BYTES)
        bucket = ["tbf", "rate", f"{link.mbit}mbit", "burst", burst, "limit", "64mb"]
        ends = self._ends
        if only:
            ends = [(only, DEVICE), (self._router, f"port{self.hosts.index(only)}")]
        for host, device in ends:
            # The shaper would cut larger packets into frames, at a cost in processor time.
            host.ip("link", "set", device, "gso_max_size", min(burst // 2, 65536))
            run("tc", "-n", host.namespace, "qdisc", "replace", "dev", device, "root", *bucket)

    def cut_off(self, host: Host, cut: bool = True) -> None:
        """The router drops all that this host sends or is sent, or with False no longer does."""
        for direction in ("from", "to"):
            self._router.ip("rule", "add" if cut else "del", direction, host.address, "blackhole")

    def sent_bytes(self) -> float:
        """By the average host so far, with every frame's headers."""
        show = ["-s", "-j", "qdisc", "show", "dev", DEVICE]
        queues = [json.loads(run("tc", "-n", host.namespace, *show))[0] for host in self.hosts]
        return sum(int(queue["bytes"]) for queue in queues) / len(queues)
