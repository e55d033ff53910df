"""What real training loops do, on several workers and shards, against one process of torch."""

import ctypes
import math

import pytest
import torch
from torch import nn, optim

import thinwire
from harness.numbers import bag, joined, normal, reduce_steps, relative_error
from harness.threads import run_workers

SHAPES = [(30, 40), (30, 40), (17,), (400, 400)]
WORKERS = 2


def plain_gradient(rank, step, number):
    return normal(SHAPES[number], rank, step, number)


def run_loop(job, make, *, steps=12, gradient=plain_gradient, between=None, clip=None, **options):
    """Trains on the workers, and with torch alone on their mean. Returns the workers' stats.

    make(model) gives the optimizer. between(optimizer, model) gives what to call after each step.
    """

    def loop(model, optimizer, gradient_of, before_step=lambda: None):
        after_step = between(optimizer, model) if between else lambda step: None
        for step in range(steps):
            for number, parameter in enumerate(model):
                parameter.grad = gradient_of(step, number)
            before_step()
            optimizer.step()
            after_step(step)
        states = optimizer.state_dict()["state"]
        return [parameter.detach() for parameter in model], {n: s for n, s in states.items() if s}

    def mean(step, number):
        given = [g for rank in range(WORKERS) if (g := gradient(rank, step, number)) is not None]
        return sum(given) / WORKERS if given else None

    def work(rank):
        model = bag(*SHAPES)
        optimizer = thinwire.DistributedOptimizer(
            make(model), model, compression=None, max_grad_norm=clip, **job, **options
        )
        result = loop(model, optimizer, lambda step, number: gradient(rank, step, number))
        optimizer.close()
        return result, optimizer.stats()

    alone = bag(*SHAPES)
    want = loop(alone, make(alone), mean, lambda: clip and nn.utils.clip_grad_norm_(alone, clip))
    results = run_workers(WORKERS, work)
    for got, _ in results:
        torch.testing.assert_close(got, want, rtol=1e-6, atol=1e-6)
    return [stats for _, stats in results]


replies = pytest.mark.parametrize("reply", ["factors", "dense"])


@replies
def test_groups_of_equal_shapes_keep_their_own_options(new_job, reply):
    def make(model):
        groups = [{"params": [model[0]], "lr": 0.1}, {"params": [model[1], model[2], model[3]]}]
        return optim.SGD(groups, lr=0.01, momentum=0.9)

    run_loop(new_job(3), make, reply=reply)


@replies
def test_one_cycle_rewrites_the_rate_and_beta1(new_job, reply):
    def between(optimizer, _):
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=13)
        return lambda _: scheduler.step()

    run_loop(new_job(3), optim.AdamW, between=between, reply=reply)


def test_options_edited_by_hand_count_from_the_next_step(new_job):
    def between(optimizer, _):
        changes = {3: {"lr": 0.05}, 5: {"momentum": 0.9}, 8: {"momentum": 0}, 9: {"momentum": 0.5}}
        return lambda step: optimizer.param_groups[0].update(changes.get(step, {}))

    run_loop(new_job(3), lambda model: optim.SGD(model, lr=0.01), between=between)


@replies
def test_a_group_is_added_beside_groups_with_and_without_decay(new_job, reply):
    def make(model):
        return optim.AdamW(
            [{"params": [model[0]]}, {"params": [model[2]], "weight_decay": 0}], weight_decay=0.5
        )

    def between(optimizer, model):
        late = {"params": [model[1], model[3]], "lr": 0.01}
        return lambda step: step == 4 and optimizer.add_param_group(late)

    run_loop(new_job(3), make, between=between, reply=reply)


@replies
def test_missing_on_some_is_zero_and_missing_on_all_is_no_step(new_job, reply):
    def gradient(rank, step, number):
        missing = [rank == 1, step % 3 == 0, True, (step + rank) % 2 == 0 or step == 5][number]
        return None if missing else plain_gradient(rank, step, number)

    run_loop(
        new_job(3),
        lambda model: optim.AdamW(model, weight_decay=0.5),
        gradient=gradient,
        reply=reply,
    )


@pytest.mark.parametrize("per_node", [1, 2])
@pytest.mark.parametrize("compression", ["powersgd:rank=2", "powersgd:rank=2,one_round=1"])
def test_a_matrix_that_never_had_a_gradient_counts_as_zero_and_is_not_sent(
    new_job, compression, per_node
):
    def run(nothing):
        job = new_job()

        def work(rank):
            weights = [normal((300, 400), n) for n in range(3)]
            place = {"rank": rank, "local_rank": rank % per_node, "local_size": per_node}
            settings = {"optimizer": "sgd:lr=0.1", "compression": compression, **place, **job}
            with joined(weights, world_size=4, **settings) as client:
                for step in range(5):
                    given = [False, rank == 3 or step > 2, True]
                    grads = [normal((300, 400), rank, step, n) for n in range(3)]
                    client.step([g if ok else nothing for g, ok in zip(grads, given, strict=True)])
                return torch.stack(weights), client.stats()["sent_bytes"]

        return run_workers(4, work)[0]

    (left_out, fewer_bytes), (zeros, all_bytes) = run(None), run(torch.zeros(300, 400))
    assert torch.equal(left_out, zeros)
    assert all_bytes - fewer_bytes >= (5 + 3) * 2 * (300 + 400)


@pytest.mark.parametrize("compression", ["powersgd:rank=2", "powersgd:rank=2,one_round=1"])
def test_a_compressed_tensor_that_nobody_has_a_gradient_for_stands_still(new_job, compression):
    def work(rank):
        weights = [normal((30, 40), n) for n in range(2)]
        settings = {"optimizer": "adamw:weight_decay=0.5", "compression": compression, **job}
        with joined(weights, rank=rank, world_size=2, **settings) as client:
            client.step([normal((30, 40), rank, n) for n in range(2)])
            before = [tensor.clone() for tensor in weights], client.save_compressor()
            client.step([None, normal((30, 40), 7) if rank == 0 else None])
            first_error = slice(-2 * 4800, -4800)
            assert torch.equal(weights[0], before[0][0])
            assert torch.equal(client.save_compressor()[first_error], before[1][first_error])
            assert not torch.equal(weights[1], before[0][1])
            assert [client.describe_state(n)[0] for n in range(2)] == [1, 2]

    job = new_job()
    run_workers(2, work)


# ---- Clipping ----


@replies
def test_clipping_is_clip_grad_norm_of_the_mean_and_adds_no_tensor_bytes(new_job, reply):
    def gradient(rank, step, number):
        return plain_gradient(rank, step, number) * (1e-3 if step % 2 else 1)

    def make(model):
        return optim.SGD(model, lr=1, momentum=0.5)

    clipped = run_loop(new_job(3), make, gradient=gradient, clip=2.0, reply=reply)[0]
    plain = run_loop(new_job(3), make, gradient=gradient, steps=1, reply=reply)[0]
    assert clipped["sent_bytes"] / clipped["steps_taken"] < plain["sent_bytes"] + 200


@pytest.mark.parametrize("compression", ["powersgd:rank=4", "powersgd:rank=4,one_round=1", "none"])
def test_clipping_gives_the_same_bits_for_any_number_of_shards(new_job, compression):
    gradients = [
        [[plain_gradient(rank, step, n) for n in range(4)] for step in range(4)]
        for rank in range(2)
    ]
    free, one, three = (
        reduce_steps(new_job(shards), gradients, compression=compression, max_grad_norm=limit)[0][0]
        for shards, limit in [(1, None), (1, 3.0), (3, 3.0)]
    )
    torch.testing.assert_close(three, one, rtol=0, atol=0)
    for unclipped, clipped in zip(free, one, strict=True):
        whole, got = (torch.cat([t.flatten() for t in step]) for step in (unclipped, clipped))
        assert relative_error(got, whole * 3 / whole.double().norm()) < 1e-6


# ---- Types, buffers and state ----


@replies
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_tensors_are_the_rounding_of_an_fp32_master(new_job, dtype, reply):
    weights = normal((30, 40), 0).to(dtype)
    master = nn.Parameter(weights.float())
    alone = optim.Adam([master], lr=1e-5)
    start = weights.clone()
    with joined(
        [weights],
        world_size=1,
        optimizer="adam:lr=1e-5",
        compression="none",
        reply=reply,
        **new_job(),
    ) as client:
        for step in range(60):
            gradient = (1 + 0.1 * normal((30, 40), step)).to(dtype)
            client.step([gradient])
            master.grad = gradient.float()
            alone.step()
            if step == 30:
                client.upload()  # which must keep the master's extra bits
        ours = client.read_state(0, "master")
    torch.testing.assert_close(ours, master.detach(), rtol=0, atol=1e-6)
    assert torch.equal(weights, ours.to(dtype))
    assert not torch.equal(weights, start)


def test_buffers_of_any_type_take_the_lowest_contributors_value(new_job):
    def work(rank):
        weights = torch.zeros(3)
        buffers = [
            torch.full((5,), rank, dtype=t) for t in (torch.int64, torch.float64, torch.int8)
        ]
        with joined([weights], rank=rank, world_size=3, **job) as client:
            for number, buffer in enumerate(buffers):
                client.add_tensor(f"b{number}", buffer, buffer=True)
            client.join()
            seen = [[int(buffer[4]) for buffer in buffers]]
            for step in range(2):
                buffers[0] += 10 + rank
                buffers[2] += rank  # unchanged on rank 0
                bad = rank == 0 and step == 1
                client.step([torch.full((3,), math.nan if bad else 1.0), None, None, None])
                seen.append([int(buffer[4]) for buffer in buffers])
        return seen

    job = new_job(3)
    assert run_workers(3, work) == 3 * [[[0, 0, 0], [10, 0, 0], [21, 0, 1]]]


@replies
def test_rank_0s_uploaded_state_becomes_the_jobs(new_job, reply):
    state = {
        "step": torch.tensor(7.0),
        "exp_avg": normal((30, 40), 1),
        "exp_avg_sq": normal((30, 40), 2) ** 2,
    }
    alone = nn.Parameter(normal((30, 40), 3))
    optimizer = optim.Adam([alone])
    optimizer.state[alone] = {key: value.clone() for key, value in state.items()}
    alone.grad = normal((30, 40), 4)
    optimizer.step()

    def work(rank):
        weights = torch.zeros(30, 40)
        settings = {"optimizer": "adam", "compression": "none", "reply": reply, **job}
        with joined([weights], rank=rank, world_size=2, **settings) as client:
            client.step([normal((30, 40), 9)])
            if rank == 0:
                weights.copy_(normal((30, 40), 3))
                client.reset_state(0, 7)
                for key in ("exp_avg", "exp_avg_sq"):
                    client.write_state(0, key, state[key])
            client.upload()
            client.step([alone.grad])
            return weights, client.describe_state(0)[0], client.read_state(0, "exp_avg")

    job = new_job()
    for got in run_workers(2, work):
        torch.testing.assert_close(
            got, (alone.detach(), 8, optimizer.state[alone]["exp_avg"]), rtol=0, atol=1e-6
        )


def test_an_excluded_tensor_travels_whole(new_job):
    model = bag((40, 50), (40, 50))
    before = [parameter.detach().clone() for parameter in model]
    compression = thinwire.PowerSGD(rank=2, exclude=[model[1]])
    optimizer = thinwire.DistributedOptimizer(
        optim.SGD(model, lr=1), model, compression=compression, **new_job()
    )
    for parameter in model:
        parameter.grad = normal((40, 50), 1)
    optimizer.step()
    optimizer.close()
    assert torch.linalg.matrix_rank(before[0] - model[0].detach(), rtol=1e-4) == 2
    assert torch.equal(model[1].detach(), before[1] - model[1].grad)


def test_the_callers_floating_point_mode_changes_nothing(new_job):
    libm, upward = ctypes.CDLL("libm.so.6"), 0x800
    gradients = [[normal((30, 40), step), 1e-39 * normal(9, step)] for step in range(5)]

    def train(odd_mode):
        weights = [normal((30, 40), 0), torch.zeros(9)]
        with joined(
            weights, world_size=1, optimizer="sgd:lr=1", compression="powersgd:rank=2", **new_job()
        ) as client:
            if odd_mode:
                assert libm.fesetround(upward) == 0
                assert torch.set_flush_denormal(True)
            for step in gradients:
                client.step(step)
            assert libm.fegetround() == (upward if odd_mode else 0)
        return weights

    usual, odd = (run_workers(1, lambda _, mode=mode: train(mode))[0] for mode in (False, True))
    torch.testing.assert_close(odd, usual, rtol=0, atol=0)
    assert usual[1].count_nonzero() == 9
