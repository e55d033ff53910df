"""Each documented limit that one client can reach. tests/fuzz/test_capacity.c has the
limits on jobs and on memory at a restart, and tests/net the one on connections."""

import os
import resource
from pathlib import Path

from harness.wire import Worker, dense_step, new_job, pb

MIB = 2**20


def stat_of(process):
    """Its seconds on a processor, which a busy machine does not stretch, and its address space."""
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"), int(fields[20])


def joining(**changes):
    return lambda worker: (worker.greet(), worker.ask_to_join(**changes))


def describing(shapes, server_count=1):
    return lambda worker: (worker.join(), worker.describe(shapes, server_count))


def announcing(**sizes):
    def act(worker):
        describing({"weight": [2]})(worker)
        worker.frames.put(pb.Frame(**sizes))

    return act


def fetching_too_much(worker):
    describing({"weight": [2]})(worker)
    for _ in range(17):
        worker.send(fetch={"turn": 2, "blocks": [0]})


LIMITS = {
    "head of 16777217 bytes is over the limit of 16777216": announcing(head_bytes=16 * MIB + 1),
    "payload of 402653184 bytes is over the limit": announcing(
        head_bytes=1, payload_bytes=384 * MIB
    ),
    "a chunk of 65537 bytes; the limit is 65536": announcing(chunk=bytes(65537)),
    "has 201 bytes; the limit is 200": lambda w: w.send(hello={"version": 1, "job": "j" * 201}),
    "has 513 bytes; the limit is 512": describing({"n" * 513: [1]}),
    "a world size of 4097; the limit is 4096 workers": joining(policy={"world_size": 4097}),
    "rank 4294967294; the limit is 4096 workers": joining(size=2**32 - 1),
    "257 servers, expected 1 to 256": describing({"weight": [1]}, 257),
    "65537 tensors; the limit is 65536": describing({str(i): [0] for i in range(65537)}),
    "17 dimensions; the limit is 16": describing({"weight": [1] * 17}),
    "more elements than the limit of 1099511627776": describing({"weight": [2**32, 2**32]}),
    "more than the limit of 1048576 blocks": describing({"weight": [2**40]}),
    "more than the limit of 16 unanswered fetches": fetching_too_much,
    "needs 1025 MiB on shard 0, where the memory limit (--max-memory) leaves 63 MiB": describing(
        {"weight": [2**13, 2**13]}
    ),
    "needs far more than 512 MiB on shard 0": describing({"weight": [2**37]}, 256),
    # As many blocks as the limit lets the server cut, over the most shards.
    "MiB on shard 0, where the memory limit": describing({"weight": [2**34 - 2**28]}, 256),
}


def test_each_limit_is_named_within_a_second_and_another_job_goes_on(cluster):
    server = cluster.server("--max-memory", "64M", env={"MALLOC_ARENA_MAX": 1})
    with new_job(server, "bystander", [2]) as bystander:
        cap = stat_of(server)[1] + 360 * MIB
        resource.prlimit(server.pid, resource.RLIMIT_AS, (cap, cap))
        for number, (words, act) in enumerate(LIMITS.items()):
            seconds = stat_of(server)[0]
            with Worker(server, f"job {number}") as worker:
                act(worker)
                assert words in worker.refusal()
            assert stat_of(server)[0] - seconds < 1, words
            assert dense_step(bystander, [[number, 1]]).tolist() == [number, 1]


def test_what_is_just_within_the_limits_is_accepted(cluster):
    with Worker(cluster.server(), "j" * 200) as worker:
        worker.join()
        worker.describe({"n" * 512: [1] * 16} | {str(i): [0] for i in range(65535)})
        assert len(worker.receive("opened")[0].intent.tensors) == 65536


def test_jobs_share_the_memory_limit_and_deleting_one_makes_room(cluster):
    server = cluster.server("--max-memory", "8M")
    flags = ["--model", "synthetic:512x512", "--steps", 1]
    assert cluster.worker([server], *flags, "--job", "first").result()["steps"] == 1
    assert "(--max-memory) leaves" in cluster.worker([server], *flags, "--job", "second").failure()
    cluster.start("thinwire", "delete", "--servers", server.address, "--job", "first").output()
    assert cluster.worker([server], *flags, "--job", "second").result()["steps"] == 1


def test_the_most_blocks_on_the_most_shards_are_refused_within_a_second(cluster):
    server = cluster.server("--max-memory", "1G")
    with Worker(server, "job") as worker:
        describing({"weight": [2**37]}, 256)(worker)
        assert "the job needs 8705 MiB on shard 0" in worker.refusal()
    assert stat_of(server)[0] < 1
