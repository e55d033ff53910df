"""Workers that combine inside nodes, against real servers."""

import re
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

from harness import addresses

FP32 = "--compression=powersgd:rank=4,wire=fp32"


def start_nodes(cluster, servers, sizes, *flags, last_flags=()):
    """`last_flags` go to the job's last rank alone."""
    places = [(local, size) for size in sizes for local in range(size)]
    command = ["thinwire-worker", "--json", "--device=cpu", "--servers", addresses(servers), *flags]
    workers = []
    for rank, (local, size) in enumerate(places):
        env = {"RANK": rank, "WORLD_SIZE": len(places), "LOCAL_RANK": local}
        own = last_flags if rank == len(places) - 1 else ()
        workers.append(cluster.start(*command, *own, env=env | {"LOCAL_WORLD_SIZE": size}))
    return workers


@pytest.fixture
def train(cluster, tiny_data):
    """Runs 8 steps, and returns the workers' results and the shards' weights as one vector."""

    def run(sizes, *flags, steps=8):
        servers = cluster.servers(2)
        job = ["--data", tiny_data, "--model=mlp:96,64", "--batch=16", "--steps", steps]
        # With SGD a wrong weight for a node shows in full; Adam would divide it away.
        job.append("--optimizer=sgd:lr=0.05,momentum=0.9")
        results = [w.result() for w in start_nodes(cluster, servers, sizes, *job, *flags)]
        assert len({result["params_hash"] for result in results}) == 1
        connected = set(re.findall(r"rank (\d+) has joined", servers[0].stderr))
        assert connected == {str(sum(sizes[:i])) for i in range(len(sizes))}
        path = cluster.folder / "weights.safetensors"
        cluster.start("thinwire", "export", "--servers", addresses(servers), "-o", path).output()
        tensors = load_file(path)
        path.unlink()
        return results, np.concatenate([tensors[name].ravel() for name in sorted(tensors)])

    return run


def distance(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(b)


@pytest.mark.parametrize(
    "flags",
    [[FP32], [FP32, "--reply=dense"], [FP32, "--max-grad-norm=0.5"], ["--compression=none"]],
    ids=" ".join,
)
def test_nodes_match_single_workers_to_rounding(train, flags):
    _, singles = train([1, 1, 1, 1], *flags)
    _, a_step_short = train([1, 1, 1, 1], *flags, steps=7)
    assert distance(a_step_short, singles) > 1e-3
    for sizes in ([2, 2], [3, 1], [4]):
        assert distance(train(sizes, *flags)[1], singles) < 1e-5, sizes


@pytest.mark.parametrize("wire", ["fp32", "int8"])
def test_two_nodes_of_two_move_half_the_bytes(train, wire):
    compression = f"--compression=powersgd:rank=4,wire={wire}"
    singles = train([1, 1, 1, 1], compression)[0]
    # Every worker reports its whole node's bytes.
    nodes = train([2, 2], compression)[0][::2]
    for way in ("sent_bytes_per_step", "received_bytes_per_step"):
        ratio = sum(r[way] for r in nodes) / sum(r[way] for r in singles)
        assert ratio == pytest.approx(0.5, abs=0.01), way


def test_int8_nodes_learn_and_both_replies_give_the_same_bits(train):
    factors, dense = (train([2, 3], f"--reply={r}", steps=40)[0] for r in ("factors", "dense"))
    assert factors[0]["accuracy"] > 0.95
    assert factors[0]["params_hash"] == dense[0]["params_hash"]


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_worker_is_named_by_its_whole_node(cluster, victim):
    flags = ["--model=synthetic:64x64", "--steps=100000000"]
    workers = start_nodes(cluster, cluster.servers(1), [3], *flags)
    for worker in workers:
        worker.wait_for("joined at step")
    workers.pop(victim).send_signal(signal.SIGKILL)
    for worker in workers:
        assert f"rank {victim} (process " in worker.failure()


def test_a_node_that_lost_a_worker_can_be_started_again(cluster):
    servers = cluster.servers(1)
    flags = ["--model=synthetic:64x64", "--resume"]
    first = start_nodes(cluster, servers, [2], *flags, "--steps=100000000")
    first[0].wait_for(r"step [1-9]")
    first[1].send_signal(signal.SIGKILL)
    first[0].failure()
    for worker in start_nodes(cluster, servers, [2], *flags, "--steps=100000000"):
        worker.wait_for(r"joined at step [1-9]")


@pytest.mark.parametrize(
    "odd",
    ["--model=synthetic:64x65", "--compression=none", "--optimizer=adamw:lr=0.5", "--reply=dense"],
)
def test_a_mismatch_inside_a_node_is_reported_by_all_of_it(cluster, odd):
    flags = ["--model=synthetic:64x64", "--optimizer=adamw:lr=0.25"]
    for worker in start_nodes(cluster, cluster.servers(1), [3], *flags, last_flags=[odd]):
        assert "rank 2" in worker.failure()


def test_the_launcher_forms_the_same_nodes(cluster):
    """A run repeats bit for bit, but only with the same grouping."""
    flags = ["--model=synthetic:64x64", "--steps=4"]
    worker = ["thinwire-worker", "--json", "--device=cpu", *flags]
    launched = cluster.start("thinwire", "run", "--workers=4", "--per-node=2", "--", *worker)
    nodes, singles = (
        start_nodes(cluster, cluster.servers(1), sizes, *flags)[0].result()["params_hash"]
        for sizes in ([2, 2], [1, 1, 1, 1])
    )
    assert launched.result()["params_hash"] == nodes != singles
