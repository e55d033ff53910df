"""The race's entrants: how each way of training on two hosts is set up on one of them."""

import datetime
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from .hosts import Host
from .language import BATCH, LanguageModel, adamw
from .trainer import Worker

_PORT, _CHECKPOINT_S = 29_400, 5


class Site(NamedTuple):
    model: LanguageModel
    number: int
    hosts: list[Host]
    servers: list[str]
    folder: Path  # that both hosts see
    life: int  # how many kills came before this process started
    options: dict[str, Any]


class Loop(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer  # whose rate the schedule sets
    step: Callable[[], object]
    # For one whose hosts must agree on the rate: the number of the step that they take next.
    shared_step: Callable[[], int] | None = None


def _adamw(site: Site) -> torch.optim.AdamW:
    """With batches this small, a beta2 of 0.95 is worse even for one machine."""
    return adamw(site.model.parameters(), 0, beta2=0.99)


def _clipping(model: nn.Module, step: Callable[[], object]) -> Callable[[], None]:
    def clip_and_step() -> None:
        nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        step()

    return clip_and_step


def alone(site: Site) -> Loop:
    optimizer = _adamw(site)
    return Loop(site.model, optimizer, _clipping(site.model, optimizer.step))


def ddp(site: Site) -> Loop:
    """After a kill both hosts start again, from a checkpoint that costs them no traffic."""
    loop, path = alone(site), site.folder / "checkpoint"
    state: dict[str, Any] = {"step": 0, "saved_s": time.monotonic()}
    if path.exists():
        saved = torch.load(path)
        site.model.load_state_dict(saved["model"])
        loop.optimizer.load_state_dict(saved["optimizer"])
    store = f"file://{site.folder}/store-{site.life}"
    model = Worker(site.model, site.number, len(site.hosts), store, []).ddp(one_bucket=True)
    if rank := site.options.get("rank"):
        hook_state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2)
        model.register_comm_hook(hook_state, powerSGD_hook.powerSGD_hook)
    else:
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)

    def step() -> None:
        loop.step()
        state["step"] += 1
        if site.number == 0 and time.monotonic() > state["saved_s"] + _CHECKPOINT_S:
            state["saved_s"] = time.monotonic()
            both = {"model": site.model.state_dict(), "optimizer": loop.optimizer.state_dict()}
            torch.save(both, path.with_suffix(".draft"))
            path.with_suffix(".draft").replace(path)

    return Loop(model, loop.optimizer, step, lambda: 10**6 * site.life + int(state["step"]))


def torchft(site: Site) -> Loop:
    """Streaming DiLoCo, with the embeddings and each layer as a fragment."""
    os.environ["RUST_LOG"] = "error"
    import torchft
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    loop, model, address = alone(site), site.model, site.hosts[site.number].address
    kept: list[Any] = [TCPStore(address, 0, is_master=True)]
    if site.number == 0:
        bind = f"{address}:{_PORT}"
        kept.append(LighthouseServer(bind=bind, min_replicas=1, heartbeat_timeout_ms=2000))
    patience = datetime.timedelta(seconds=20)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(patience),
        load_state_dict=model.load_state_dict,
        state_dict=model.state_dict,
        min_replica_size=1,
        use_async_quorum=False,
        timeout=patience,
        rank=0,
        world_size=1,
        store_addr=address,
        store_port=kept[0].port,
        lighthouse_addr=f"http://{site.hosts[0].address}:{_PORT}",
        replica_id=str(site.number),
        hostname=socket.gethostname(),
        init_sync=False,
    )
    fragments = [nn.ParameterList([model.words, model.positions, model.norm.weight]), *model.layers]
    momentum = site.options["momentum"]
    outer = [
        torch.optim.SGD(part.parameters(), site.options["outer"], momentum, nesterov=momentum > 0)
        for part in fragments
    ]
    every, delay = site.options["every"], site.options["delay"]
    diloco = DiLoCo(
        manager,
        fragments,
        loop.optimizer,
        outer,
        every,
        pin_memory=False,
        use_bucketization=True,
        fragment_sync_delay=delay,
        fragment_update_alpha=site.options["alpha"],
    )
    _alive.extend([*kept, diloco.__enter__()])
    return loop


def hivemind(site: Site) -> Loop:
    """Local updates, with the weights averaged in fp16 in the background."""
    # Its expert layers, which are not used here, need a decorator that PyTorch has removed.
    vars(torch.jit).setdefault("script", lambda function: function)
    import hivemind
    from hivemind.compression import Float16Compression

    note = site.folder / "first-peer"
    while site.number > 0 and not note.exists():
        time.sleep(0.1)  # the race ends this process if the first never comes
    dht = hivemind.DHT(
        [note.read_text()] if site.number > 0 else None,
        host_maddrs=[f"/ip4/{site.hosts[site.number].address}/tcp/0"],
        start=True,
    )
    if site.number == 0:
        note.with_suffix(".draft").write_text(str(dht.get_visible_maddrs()[0]))
        note.with_suffix(".draft").replace(note)
    inner = _adamw(site)
    optimizer = hivemind.Optimizer(
        dht=dht,
        run_id="race",
        optimizer=inner,
        batch_size_per_step=BATCH,
        target_batch_size=2 * BATCH * site.options["every"],
        use_local_updates=True,
        delay_state_averaging=site.options["background"],
        matchmaking_time=2,
        averaging_timeout=15,
        state_averaging_compression=Float16Compression(),
        load_state_compression=Float16Compression(),
        averager_opts={"request_timeout": 1.5, "target_group_size": 2},
    )
    return Loop(site.model, inner, _clipping(site.model, optimizer.step))


def distributed_optimizer(site: Site) -> Loop:
    import thinwire

    optimizer = thinwire.DistributedOptimizer(
        _adamw(site),
        site.model,
        servers=site.servers,
        max_grad_norm=1,
        min_workers=1,
        resume=True,
        **site.options,
    )
    return Loop(site.model, optimizer, optimizer.step, lambda: optimizer.global_step)


def attach(site: Site) -> Loop:
    import thinwire

    loop = alone(site)
    _alive.append(thinwire.attach(loop.optimizer, site.model, servers=site.servers, **site.options))
    return loop


# What must last as long as its process.
_alive: list[object] = []


class Entrant(NamedTuple):
    label: str
    set_up: Callable[[Site], Loop]
    rate: float
    options: dict[str, Any]

    @property
    def is_ours(self) -> bool:
        return self.set_up in (distributed_optimizer, attach)


# docs/performance.md says how these were chosen.
ENTRANTS = {
    "alone": Entrant("One machine alone", alone, 1.1e-3, {}),
    "ddp": Entrant("DDP, fp16", ddp, 2e-3, {}),
    "stock": Entrant("DDP, PowerSGD hook", ddp, 1.4e-3, {"rank": 2}),
    "torchft": Entrant(
        "torchft's DiLoCo",
        torchft,
        1.1e-3,
        {"every": 60, "delay": 19, "outer": 0.7, "momentum": 0.8, "alpha": 0.5},
    ),
    "hivemind": Entrant("hivemind", hivemind, 1.1e-3, {"every": 240, "background": True}),
    "thinwire": Entrant("thinwire", distributed_optimizer, 1.4e-3, {}),
    "overlap": Entrant("thinwire, `overlap`", distributed_optimizer, 1.4e-3, {"overlap": True}),
    "attach": Entrant("thinwire, `attach`", attach, 1e-3, {}),
}
