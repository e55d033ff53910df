"""One entrant's run in the race: real training on two hosts, until a time is up."""

import contextlib
import multiprocessing
import os
import signal
import socket
import tempfile
import time
from pathlib import Path

import torch

from . import entrants
from .entrants import Entrant, Site
from .hosts import Failure, Network, libc
from .language import BATCH, LanguageModel, corpus, mean_loss, rate_factor
from .results import BUILD, Link, Row
from .session import KEEP_HEAP, become_worker

CALM, SLOW_SITE, KILLS = "calm", "slow site", "kills"
SLOWDOWN, KILL_EVERY_S, DOWN_S = 3, 120, 10
_PATIENCE_S, _SHARD_PORT, _TICK_US, _CLONE_NEWUTS = 120, 7878, 2000, 0x04000000


class Run(contextlib.ExitStack):
    """The learning rate follows the clock, so each entrant's schedule fills the time exactly."""

    def __init__(self, entrant: Entrant, scenario: str, link: Link, seconds: float) -> None:
        super().__init__()
        self._entrant, self._scenario, self._link, self._seconds = entrant, scenario, link, seconds
        self._network = self.enter_context(Network(link.round_trip_ms, tick_us=_TICK_US))
        self._hosts = self._network.hosts[: 1 if entrant.set_up is entrants.alone else 2]
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._servers = [f"{host.address}:{_SHARD_PORT}" for host in self._hosts]
        self._running = [self.enter_context(contextlib.ExitStack()) for _ in self._hosts]
        self._sites: dict[int, multiprocessing.process.BaseProcess] = {}
        # These are in shared memory. The weights can then be scored whatever a site is waiting for.
        self._models: dict[int, LanguageModel] = {}
        self._steps = torch.zeros(len(self._hosts), dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]
        self._start_s = torch.zeros((), dtype=torch.float64).share_memory_()  # type: ignore[no-untyped-call]

    def _start_host(self, number: int, life: int) -> None:
        if self._entrant.is_ours:
            state = self._folder / f"shard-{number}"
            self._hosts[number].start_shard(self._running[number], port=_SHARD_PORT, state=state)
        torch.manual_seed(0)
        self._models[number] = LanguageModel().share_memory()
        site = multiprocessing.get_context("fork").Process(target=self._train, args=(number, life))
        site.start()
        assert site.pid
        os.setpgid(site.pid, site.pid)  # a peer may start processes of its own
        self._sites[number] = site
        self._running[number].callback(site.join)
        self._running[number].callback(_kill_group, site.pid)

    def _progress(self, shared_step: int | None) -> float:
        """The first host to reach a shared step reads the clock for both."""
        own = (time.monotonic() - float(self._start_s)) / self._seconds
        if shared_step is None:
            return own
        note = self._folder / f"step-{shared_step}"
        with contextlib.suppress(FileExistsError):
            note.symlink_to(repr(own))
        return float(note.readlink().name)

    def _train(self, number: int, life: int) -> None:
        become_worker(self._hosts[number], KEEP_HEAP)
        if libc.unshare(_CLONE_NEWUTS) != 0:
            raise Failure("cannot give the host a name of its own")
        socket.sethostname(self._hosts[number].address)
        os.environ.update(RANK=str(number), WORLD_SIZE="2", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        os.environ["THINWIRE_LIBRARY"] = str(BUILD / "lib" / "libthinwire.so")
        model, options = self._models[number], self._entrant.options
        site = Site(model, number, self._hosts, self._servers, self._folder, life, options)
        loop = self._entrant.set_up(site)
        (self._folder / f"ready-{number}").touch()
        while not self._start_s:
            time.sleep(0.005)

        windows, _ = corpus()
        torch.manual_seed(1 + number + 2 * life)
        while True:
            began_s = time.thread_time()
            model.zero_grad()
            loop.model(windows[torch.randint(len(windows), (BATCH,))]).backward()
            if self._scenario == SLOW_SITE and number == 1:
                time.sleep((SLOWDOWN - 1) * (time.thread_time() - began_s))
            shared_step = loop.shared_step() if loop.shared_step else None
            step = int(self._steps[number]) if shared_step is None else shared_step
            factor = rate_factor(step, self._progress(shared_step))
            loop.optimizer.param_groups[0]["lr"] = self._entrant.rate * factor
            loop.step()
            self._steps[number] += 1

    def _wait_until(self, elapsed_s: float) -> None:
        time.sleep(max(0, float(self._start_s) + min(elapsed_s, self._seconds) - time.monotonic()))

    def _dead_hosts(self) -> list[int]:
        return [number for number, site in self._sites.items() if not site.is_alive()]

    def _kill_and_restart(self, life: int, at_s: float) -> None:
        """The second host loses its worker and its shard. DDP takes the first one with it."""
        self._wait_until(at_s)
        lost = [0, 1] if self._entrant.set_up is entrants.ddp else [1]
        for number in lost:
            self._running[number].close()
        self._wait_until(at_s + DOWN_S)
        for number in lost:
            self._start_host(number, life)

    def _best_loss(self) -> float:
        """Of the first host's weights, or of a mean with the other's that costs no time."""
        first, *others = self._models.values()
        losses = [mean_loss(first, corpus()[1])]
        for other in others:
            for own, theirs in zip(first.parameters(), other.parameters(), strict=True):
                own.detach().lerp_(theirs.detach(), 0.5)
            losses.append(mean_loss(first, corpus()[1]))
        return min(losses)

    def finish(self) -> Row:
        """The hosts meet on an open link. The clock starts once both are ready."""
        corpus()
        for number in range(len(self._hosts)):
            self._start_host(number, life=0)
        deadline_s = time.monotonic() + _PATIENCE_S
        while len(list(self._folder.glob("ready-*"))) < len(self._hosts):
            if self._dead_hosts() or time.monotonic() > deadline_s:
                raise Failure(f"{self._entrant.label} does not start")
            time.sleep(0.05)
        self._network.shape(self._link)
        self._start_s.fill_(time.monotonic())
        # Even a run that is shorter than the time between kills has one.
        first_s = int(min(self._seconds / 3, KILL_EVERY_S / 2))
        kills = range(first_s, int(self._seconds), KILL_EVERY_S)
        for life, at_s in enumerate(kills if self._scenario == KILLS else (), 1):
            self._kill_and_restart(life, at_s)
        self._wait_until(self._seconds)
        died = self._dead_hosts()
        for running in self._running:
            running.close()
        return {"loss": self._best_loss(), "steps": self._steps.tolist(), "died": died}


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
