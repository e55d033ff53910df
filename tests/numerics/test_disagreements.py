"""Workers whose tensors or calls differ. What flags can cause is tested with the programs."""

import pytest
import torch

import thinwire
from harness.numbers import joined, normal
from harness.threads import run_workers
from thinwire._client import Client

USUAL = [("a", (4, 5), {}), ("b", (6,), {})]
DECLARATIONS = {
    "name": ([("a", (4, 5), {}), ("c", (6,), {})], "the name of tensor 1", "b", "c"),
    "order": (USUAL[::-1], "the name of tensor 0", "a", "b"),
    "shape": ([("a", (5, 4), {}), USUAL[1]], "the shape of a", "[4, 5]", "[5, 4]"),
    "type": ([USUAL[0], ("b", (6,), {"dtype": torch.bfloat16})], "the type of b", "F32", "BF16"),
    "group": ([USUAL[0], ("b", (6,), {"group": 1})], "the group of b", "0", "1"),
    "role": ([USUAL[0], ("b", (6,), {"buffer": True})], "the role of b", "a parameter", "a buffer"),
    "count": (USUAL[:1], "tensor 1", "b", "none"),
}


def declare(job, tensors, **options):
    client = Client(**job, **options)
    try:
        for name, shape, extra in tensors:
            flags = {key: value for key, value in extra.items() if key != "dtype"}
            client.add_tensor(name, torch.zeros(shape, dtype=extra.get("dtype")), **flags)
        client.join()
        client.finish()
    finally:
        client.destroy()


def assert_all_fail_with(results, subject, usual, odd):
    want = f"workers disagree on {subject}: rank 0 has {usual}, rank 2 has {odd}"
    assert [(type(result), str(result)) for result in results] == 3 * [(thinwire.Error, want)]


@pytest.mark.parametrize("kind", DECLARATIONS)
def test_tensors_that_differ_are_named_to_all_and_create_nothing(new_job, kind):
    tensors, *words = DECLARATIONS[kind]
    job = new_job(3)

    def attempt(odd):
        def work(rank):
            declare(job, odd if rank == 2 else USUAL, rank=rank, world_size=3)

        return run_workers(3, work, errors=True)

    assert_all_fail_with(attempt(tensors), *words)
    assert attempt(USUAL) == 3 * [None]


@pytest.mark.parametrize("kind", DECLARATIONS)
def test_a_joiner_whose_tensors_differ_is_told_what_the_job_has(new_job, kind):
    tensors, subject, usual, odd = DECLARATIONS[kind]
    job = new_job(3)
    declare(job, USUAL, world_size=1)
    with pytest.raises(thinwire.Error) as raised:
        declare(job, tensors, world_size=1, resume=True)
    want = f"rank 0 disagrees with the job on {subject}: the job has {usual}, rank 0 has {odd}"
    assert str(raised.value) == want


def edit_rate(client, odd, _):
    client.set_option(0, "lr", 0.5 if odd else 0.25)
    client.step([torch.ones(30, 40)])


def upload_or_step(client, odd, _):
    client.upload() if odd else client.step([torch.ones(30, 40)])


def add_or_step(client, odd, _):
    if odd:
        client.add_tensor("late", torch.zeros(3))
    client.step([torch.ones(30, 40), None][: 1 + odd])


def load_checkpoint(client, odd, checkpoints):
    client.load_compressor(checkpoints[0 if odd else 1])
    client.upload()


CALLS = {
    "option": (edit_rate, "lr of group 0 at step 2", "0.25", "0.5"),
    "upload": (upload_or_step, "the next call", "a step", "an upload"),
    "addition": (add_or_step, "the next call", "a step", "new tensors"),
    "step": (load_checkpoint, "the step of their checkpoints", "2", "1"),
}


@pytest.mark.parametrize("kind", CALLS)
def test_calls_that_differ_are_named_to_all_and_change_nothing(new_job, kind):
    call, *words = CALLS[kind]
    job = new_job(3)
    weights = [normal((30, 40), rank) for rank in range(3)]
    before = {}

    def work(rank):
        with joined([weights[rank]], rank=rank, world_size=3, **job) as client:
            checkpoints = []
            for step in range(2):
                client.step([normal((30, 40), rank, step)])
                checkpoints.append(client.save_compressor())
            before[rank] = weights[rank].clone()
            call(client, rank == 2, checkpoints)

    assert_all_fail_with(run_workers(3, work, errors=True), *words)
    jobs = torch.zeros(30, 40)
    with joined([jobs], world_size=1, resume=True, **job) as client:
        assert client.stats()["step"] == 2
    assert all(torch.equal(tensor, before[0]) for tensor in (jobs, *weights))
