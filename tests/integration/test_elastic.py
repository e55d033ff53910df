"""Workers and servers that die, freeze, leave and arrive."""

import shutil
import signal
import time

import pytest

from harness import addresses, wait_until
from harness.durable import Shards, driver, kill_together, node, status, thinwire

SMALL = ["--model", "synthetic:128x128,128x128"]
ENDLESS = [*SMALL, "--steps", 10**9]


def the_hash(workers):
    [params_hash] = {worker.result()["params_hash"] for worker in workers}
    return params_hash


def joining_step(worker):
    return int(worker.wait_for(r"joined at step (\d+)")[1])


def step_of(cluster, servers):
    return min(job["step"] for [job] in status(cluster, servers))


def under_way(workers):
    for worker in workers:
        worker.wait_for(r"step \d+/")
    return workers


def test_fashion_mnist_with_workers_killed_frozen_replaced_and_added(cluster):
    flags = ["--model", "mlp:256,256", "--steps", 800, "--min-workers", 2, "--grace", 1]
    calm = cluster.train(*flags, workers=3, shards=2)[0]

    servers = cluster.servers(2)
    steady, frozen, killed = cluster.workers(servers, 3, *flags)
    steady.wait_for("step 80/")
    killed.kill()
    steady.wait_for("going on without rank 2")
    steady.wait_for("step 160/")
    # Until it is given up, the job waits; so the newcomers cannot be too late.
    frozen.send_signal(signal.SIGSTOP)
    newcomers = [cluster.worker(servers, *flags, "--resume", rank=r, world_size=3) for r in (2, 3)]
    steady.wait_for("going on without rank 1")
    steady.wait_for("step 320/")
    frozen.send_signal(signal.SIGCONT)

    the_hash([steady, frozen, *newcomers])
    assert "rank 1 rejoins: the job has gone on without this worker" in frozen.stderr
    for worker in (frozen, *newcomers):
        assert "step 720/" in worker.stderr
    assert calm["accuracy"] > 0.85
    assert abs(steady.result()["accuracy"] - calm["accuracy"]) <= 0.01


def test_a_frozen_worker_and_a_frozen_server_are_named_within_15_s(cluster):
    # Two jobs, to share the wait.
    servers, others = cluster.servers(2), cluster.servers(2)
    waiter, frozen = under_way(cluster.workers(servers, 2, *ENDLESS))
    [other_waiter] = under_way(cluster.workers(others, 1, *ENDLESS))
    frozen.send_signal(signal.SIGSTOP)
    others[1].send_signal(signal.SIGSTOP)
    deadline = time.monotonic() + 15
    report = thinwire(cluster, "status", "--servers", addresses(others))
    copy = thinwire(cluster, "export", "--servers", addresses(others), "-o", cluster.folder / "x")

    waiter.wait_for("waiting for rank 1", deadline - time.monotonic())
    wait_until(lambda: any("rank 1 at" in s.stderr for s in servers), "a server to name it", 5)
    other_waiter.wait_for(f"lost server {others[1].address}", deadline - time.monotonic())
    for command in (report, copy):
        assert f"server {others[1].address}: " in command.failure(timeout=1)
    assert "job default: step" in report.stdout
    jobs = [job for [job] in status(cluster, servers)]
    assert {m["rank"] for job in jobs for m in job["members"] if m["awaited"]} == {1}
    assert max(job["waited_ms"] for job in jobs) > 5000

    before = [step_of(cluster, servers), step_of(cluster, others[:1])]
    frozen.send_signal(signal.SIGCONT)
    others[1].send_signal(signal.SIGCONT)
    for thawed, step in zip((servers, others), before, strict=True):
        wait_until(lambda t=thawed, s=step: step_of(cluster, t) > s + 5, "the job to go on")


@pytest.mark.parametrize("reply", ["factors", "dense"])
def test_by_default_the_job_waits_for_a_replacement(cluster, reply):
    servers = cluster.servers(2)
    common = {"world_size": 2, "reply": reply, "clip": 1}
    survivor, victim = (driver(cluster, servers, rank=rank, **common) for rank in range(2))
    victim.reach(5)
    victim.kill()
    last = max(victim.history)
    replacement = driver(cluster, servers, rank=1, resume=True, steps=last + 20, **common)
    replacement.output()
    survivor.reach(last + 20)

    assert last <= min(replacement.history) <= last + 2
    assert replacement.history.items() <= survivor.history.items()


def test_a_node_is_left_out_and_replaced_as_one(cluster):
    servers = cluster.servers(2)

    def pair(first_rank, *flags):
        flags = [*ENDLESS, "--min-workers", 2, "--grace", 0.2, *flags]
        return node(cluster, servers, *flags, first_rank=first_rank, size=2, world_size=4)

    steady, _, leader, member = under_way(pair(0) + pair(2))
    member.kill()
    assert "rank 3" in leader.failure()
    left_at = int(steady.wait_for(r"going on without ranks 2 to 3 from step (\d+)")[1])
    assert joining_step(under_way(pair(2, "--resume"))[1]) >= left_at
    for [job] in status(cluster, servers):
        members = [(m["rank"], m["size"], m["standing"]) for m in job["members"]]
        assert members == [(0, 2, "active"), (2, 2, "active")]


def test_after_everything_is_killed_at_once_the_job_resumes(cluster, tmp_path):
    shards = Shards(cluster, tmp_path, 2).start_all()
    common = {"world_size": 2, "clip": 1}
    old = [driver(cluster, shards.addresses, rank=rank, **common) for rank in range(2)]
    old[0].reach(10)
    kill_together([*old, *shards.servers])
    last = max(max(worker.history) for worker in old)

    common |= {"resume": True, "steps": last + 10}
    new = [driver(cluster, shards.addresses, rank=rank, **common) for rank in range(2)]
    shards.start_all()
    assert new[0].result() == new[1].result()
    assert last <= min(new[0].history) <= last + 2


def test_after_an_early_finisher_the_rest_go_on_with_a_smaller_divisor(cluster):
    # With plain SGD, a divisor that stayed at two would halve the later updates.
    def run(*steps, resume_to=None):
        servers = cluster.servers(2)
        common = {"optimizer": "sgd:lr=0.1", "compression": "none"}
        workers = [
            driver(cluster, servers, rank=rank, world_size=2, steps=own, **common)
            for rank, own in enumerate(steps)
        ]
        results = [worker.result() for worker in workers]
        if resume_to:
            return driver(cluster, servers, resume=True, steps=resume_to, **common).result()
        return results[0]

    assert run(10, 4) == run(4, 4, resume_to=10)


def test_of_two_workers_with_one_rank_the_later_stays(cluster):
    servers = cluster.servers(2)
    other, first = under_way(cluster.workers(servers, 2, *ENDLESS))
    second = cluster.worker(servers, *ENDLESS, "--resume", rank=1, world_size=2)
    assert first.failure().endswith("another worker has taken over rank 1")
    step = joining_step(second)
    wait_until(lambda: step_of(cluster, servers) > step + 5, "the job to go on")
    assert (other.status, second.status) == (None, None)


def test_sigterm_ends_a_server_cleanly_and_loses_nothing(cluster, tmp_path):
    calm = driver(cluster, cluster.servers(1))
    shards = Shards(cluster, tmp_path, 2).start_all()
    worker = driver(cluster, shards.addresses)
    worker.reach(5)
    shards.servers[1].send_signal(signal.SIGTERM)
    assert shards.servers[1].wait(timeout=5) == 0
    worker.wait_for(f"lost server {shards.addresses[1]}")
    step = max(worker.history) + 5
    shards.start(1)
    for each in (worker, calm):
        each.reach(step)
    assert worker.history[step] == calm.history[step]


def test_sigterm_ends_a_waiting_worker_and_the_others_go_on(cluster):
    servers = cluster.servers(1)
    flags = [*ENDLESS, "--min-workers", 1, "--grace", 0.1]
    steady, leaver = under_way(cluster.workers(servers, 2, *flags))
    steady.send_signal(signal.SIGSTOP)
    leaver.send_signal(signal.SIGTERM)
    assert "interrupted" in leaver.failure(timeout=5)
    steady.send_signal(signal.SIGCONT)
    steady.wait_for("going on without rank 1")


def test_a_timeout_gives_every_worker_one_message(cluster):
    *survivors, victim = under_way(cluster.workers(cluster.servers(2), 4, *ENDLESS, "--timeout", 3))
    victim.kill()
    [message] = {worker.failure() for worker in survivors}
    assert "timed out after 3 s waiting for rank 3 (disconnected) at step" in message
    assert all(worker.stderr.count("timed out") == 1 for worker in survivors)


@pytest.mark.parametrize("state", ["none", "old"])
def test_a_server_that_returns_without_the_latest_state_stops_the_job(cluster, tmp_path, state):
    shards = Shards(cluster, tmp_path, 2).start_all()
    workers = [driver(cluster, shards.addresses, rank=rank, world_size=2) for rank in range(2)]
    workers[0].reach(2)
    shards.servers[1].send_signal(signal.SIGSTOP)
    shutil.copytree(shards.folders[1], tmp_path / "old")
    shards.servers[1].send_signal(signal.SIGCONT)
    workers[0].reach(max(workers[0].history) + 5)
    shards.servers[1].kill()
    shards.folders[1] = tmp_path / state
    shards.start(1)

    words = {"none": "the server has lost job default", "old": "the server has lost steps of job"}
    for worker in workers:
        assert f"{shards.addresses[1]}: {words[state]}" in worker.failure()
    # Nor may a new start take the shards for a job that can go on.
    again = [
        driver(cluster, shards.addresses, rank=rank, world_size=2, resume=True) for rank in range(2)
    ]
    for worker in again:
        assert words[state] in worker.failure(timeout=20)


@pytest.mark.parametrize("reply", ["factors", "dense"])
def test_a_stray_replica_is_named_and_rejoins(cluster, reply):
    servers = cluster.servers(2)
    steady = driver(cluster, servers, rank=0, world_size=2, reply=reply)
    stray = driver(cluster, servers, rank=1, world_size=2, reply=reply, edit=5)
    stray.wait_for("rank 1 strayed from the job in tensor fc.weight before step 5")
    step = max(steady.history) + 10
    for worker in (steady, stray):
        worker.reach(step)
    assert stray.history[step] == steady.history[step]
    assert "strayed" not in steady.stderr


@pytest.mark.parametrize("reply", ["factors", "dense"])
def test_weights_edited_on_every_worker_are_an_error_that_names_the_tensor(cluster, reply):
    servers = cluster.servers(2)
    workers = [driver(cluster, servers, rank=r, world_size=2, reply=reply, edit=5) for r in (0, 1)]
    [message] = {worker.failure() for worker in workers}
    assert "tensor fc.weight was changed outside the optimizer before step 5" in message
    assert "upload" in message


def test_a_resumed_job_does_not_warm_up_again(cluster, tmp_path):
    shards = Shards(cluster, tmp_path, 1)

    def bytes_per_step(steps):
        flags = [*SMALL, "--compression", "powersgd:start_step=3", "--steps", steps, "--resume"]
        result = cluster.worker(shards.start_all().addresses, *flags).result()
        shards.stop()
        return result["sent_bytes_per_step"]

    assert bytes_per_step(3) > 2 * 128 * 128 * 4 > 10 * bytes_per_step(4)
