"""Workers that disagree all get one message, and the servers carry on."""

import re

import pytest

from harness import addresses

FLAGS = ["--model", "synthetic:64x96,96", "--steps", 3, "--timeout", 20]

# What rank 2 alone is given, and what the message must hold besides the ranks.
CASES = {
    "shape": (["--model", "synthetic:64x97,96"], ["tensor0", "96", "97"]),
    "fewer tensors": (["--model", "synthetic:64x96"], ["tensor1"]),
    "more tensors": (["--model", "synthetic:64x96,96,5"], ["tensor2"]),
    "optimizer": (["--optimizer", "rmsprop"], ["adamw", "rmsprop"]),
    "compression": (["--compression", "none"], ["powersgd", "none"]),
    "rank": (["--compression", "powersgd:rank=7"], ["has 16", "has 7"]),
    "wire": (["--compression", "powersgd:wire=fp32"], ["int8", "fp32"]),
    "reply": (["--reply", "dense"], ["factors", "dense"]),
    "world size": (["--world-size", 4], ["world", "3", "4"]),
}

# These may change at any step, so they are compared when the job already exists.
STEP_CASES = {
    "option": (["--optimizer", "adamw:weight_decay=0.25"], ["weight_decay", "0.01", "0.25"]),
    "rate": (["--optimizer", "adamw:lr=0.5"], ["lr", "0.001", "0.5"]),
    "schedule": (["--steps", 30], ["lr", "step 2", "0.001", "0.000666"]),
    "clipping": (["--max-grad-norm", 1.5], ["max_grad_norm", "1.5"]),
}


def common_message(workers):
    [message] = {worker.failure() for worker in workers}
    return message


def check_disagreement(cluster, servers, odd_flags, words, flags=()):
    flags = [*FLAGS, *flags]
    workers = [cluster.worker(servers, *flags, rank=rank, world_size=3) for rank in (0, 1)]
    workers.append(cluster.worker(servers, *flags, *odd_flags, rank=2, world_size=3))
    message = common_message(workers)
    assert re.search(r"rank [01]\b", message), message
    for word in ["rank 2", *words]:
        assert word in message


def correct_run(cluster, servers, *flags):
    workers = cluster.workers(servers, 3, *FLAGS, *flags)
    [params_hash] = {worker.result()["params_hash"] for worker in workers}
    return params_hash


@pytest.mark.parametrize("kind", CASES)
def test_a_disagreement_is_named_to_every_worker(cluster, kind):
    servers = cluster.servers(2)
    check_disagreement(cluster, servers, *CASES[kind])
    correct_run(cluster, servers)


@pytest.mark.parametrize("kind", STEP_CASES)
def test_a_disputed_step_changes_nothing(cluster, kind):
    servers = cluster.servers(2)
    exact = ["--compression", "none"]  # error buffers would be lost with their workers
    check_disagreement(cluster, servers, *STEP_CASES[kind], flags=exact)
    undisturbed = correct_run(cluster, servers, *exact, "--job", "another")
    # A job that took no step gives up its name. Only the schedules part later.
    again = ["--resume"] if kind == "schedule" else []
    assert correct_run(cluster, servers, *exact, *again) == undisturbed


def test_servers_in_another_order_are_named_to_every_worker(cluster):
    servers = cluster.servers(2)
    check_disagreement(cluster, servers, ["--servers", addresses(servers[::-1])], ["order"])
    correct_run(cluster, servers)


def test_a_reused_job_name_never_swallows_a_new_run(cluster):
    servers = cluster.servers(2)
    correct_run(cluster, servers, "--job", "taken")
    message = common_message(cluster.workers(servers, 3, *FLAGS, "--job", "taken"))
    assert "taken" in message
    assert "resume" in message
    correct_run(cluster, servers, "--job", "another")
