"""What the exchange delivers, against DDP, its PowerSGD hook, and PowerSGD in float64."""

import math
from pathlib import Path

import pytest
import torch

from harness.numbers import joined, mean_of, normal, reduce_steps, relative_error

RANK = 4
EXACT = f"powersgd:rank={RANK},wire=fp32,dither=0"


def low_rank(shape, *seed):
    rows, cols = shape[0], math.prod(shape[1:])
    return (normal((rows, RANK), 1, *seed) @ normal((RANK, cols), 2, *seed)).view(shape)


def random_steps(workers, steps, shapes):
    return [
        [[normal(shape, rank, step, n) for n, shape in enumerate(shapes)] for step in range(steps)]
        for rank in range(workers)
    ]


def test_gradients_are_those_of_ddp_and_of_its_powersgd_hook(new_job, cluster, tmp_path):
    plain = [random_steps(workers, 3, [(300, 500), (7,), (4, 3, 2, 2)]) for workers in (2, 3)]

    # Both send two steps whole. A gradient of the factors' own rank then passes with no error and
    # leaves its row space as Q, so that ten steps follow from the same start.
    shapes = [(96, 64), (40, 6, 3, 3), (33,)]
    compressed = random_steps(2, 13, shapes)
    for own in compressed:
        own[2][:2] = [low_rank(shape, n) for n, shape in enumerate(shapes[:2])]
        for step in own[3:]:
            step[:2] = [g + 0.5 * seed for g, seed in zip(step[:2], own[2][:2], strict=True)]

    jobs = [(plain[0], None), (plain[1], None), (compressed, RANK)]
    torch.save(jobs, tmp_path / "jobs.pt")
    peer = Path(__file__).with_name("ddp_peer.py")
    process = cluster.python(peer, tmp_path / "jobs.pt", tmp_path / "results.pt")
    assert process.wait() == 0

    for (gradients, rank), want in zip(jobs, torch.load(tmp_path / "results.pt"), strict=True):
        compression = f"{EXACT},start_step=2" if rank else "none"
        for got, _ in reduce_steps(new_job(), gradients, compression=compression):
            for step, (ours, theirs) in enumerate(zip(got, want, strict=True)):
                errors = [relative_error(a, b) for a, b in zip(ours, theirs, strict=True)]
                assert max(errors) < (1e-4 if rank else 2e-7), step
    assert torch.linalg.matrix_rank(want[-1][0]) == RANK


class Reference:
    """PowerSGD on the workers' mean, in float64, just after a gradient of its own rank."""

    def __init__(self, seed, delivered, *, error_feedback=True, one_round=False):
        left, _, right = torch.linalg.svd(seed)
        self.p, self.q = left[:, :RANK], right[:RANK].T
        self.error = seed - delivered
        self.error_feedback, self.one_round = error_feedback, one_round

    def step(self, gradient):
        matrix = gradient + self.error * self.error_feedback
        y = matrix @ self.q
        if not self.one_round:
            self.p = torch.linalg.qr(y).Q
        z = matrix.T @ self.p
        result = self.p @ z.T
        if self.one_round:
            result += (y - self.p @ (self.p.T @ y)) @ self.q.T
        self.p, self.q = torch.linalg.qr(y).Q, torch.linalg.qr(z).Q
        self.error = matrix - result
        return result


@pytest.mark.parametrize(
    ("start_step", "switches"),
    [(0, {}), (1, {}), (2, {}), (0, {"error_feedback": False}), (1, {"one_round": True})],
)
def test_each_variant_follows_float64(new_job, start_step, switches):
    gradients = random_steps(3, start_step + 9, [(50, 70)])
    for own in gradients:
        own[start_step] = [low_rank((50, 70))]
    options = "".join(f",{key}={value}" for key, value in switches.items())
    compression = f"{EXACT},start_step={start_step}{options}"
    got = [step[0] for step in reduce_steps(new_job(), gradients, compression=compression)[0][0]]

    for step in range(start_step):
        assert relative_error(got[step], mean_of(gradients, step)) < 2e-7
    reference = Reference(mean_of(gradients, start_step), got[start_step], **switches)
    for step in range(start_step + 1, len(got)):
        assert relative_error(got[step], reference.step(mean_of(gradients, step))) < 1e-4, step


def test_batched_is_powersgd_of_one_padded_square(new_job):
    shapes, side, count = [(20, 30), (77,), (), (9, 10, 10)], 40, 1578

    def square(tensors):
        flat = torch.cat([tensor.flatten().double() for tensor in tensors])
        return torch.nn.functional.pad(flat, (0, side * side - count)).view(side, side)

    seed = low_rank((side, side))
    seed[-1] = 0  # the row that holds the padding
    pieces = seed.flatten()[:count].split([math.prod(shape) for shape in shapes])
    gradients = random_steps(2, 9, shapes)
    for own in gradients:
        own[0] = [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
    got, _ = reduce_steps(new_job(), gradients, compression=f"{EXACT},batched=1")[1]

    reference = Reference(seed.double(), square(got[0]))
    for step in range(1, len(got)):
        want = reference.step((square(gradients[0][step]) + square(gradients[1][step])) / 2)
        assert relative_error(square(got[step]).flatten()[:count], want.flatten()[:count]) < 1e-4


@pytest.mark.parametrize(
    ("compression", "workers", "per_node", "tolerance"),
    [
        ("wire=fp32", 3, 1, 1e-5),
        ("wire=fp32,one_round=1", 2, 1, 1e-5),
        ("wire=fp32,warm_start=0", 2, 1, 1e-5),
        # A lone contributor keeps all rounding. Among several, the shard's own is not fed back.
        ("wire=int8", 1, 1, 1e-5),
        ("wire=int8", 2, 2, 1e-5),
        ("wire=int8,one_round=1", 2, 2, 1e-5),
        ("wire=int8", 2, 1, 5e-2),
    ],
)
def test_what_is_delivered_plus_the_errors_is_what_was_given(
    new_job, compression, workers, per_node, tolerance
):
    shape, steps = (40, 56), 300
    gradients = random_steps(workers, steps, [shape])

    def error_of(client):
        return client.save_compressor()[-4 * math.prod(shape) :].view(torch.float32).view(shape)

    results = reduce_steps(
        new_job(1),
        gradients,
        per_node=per_node,
        after=error_of,
        compression=f"powersgd:rank={RANK},{compression}",
    )
    given = sum(mean_of(gradients, step) for step in range(steps))
    delivered = sum(step[0].double() for step in results[0][0])
    error = sum(error.double() for _, error in results) / workers
    assert relative_error(delivered + error, given) < tolerance
    assert 2 * tolerance < relative_error(delivered, given) < 0.5


@pytest.mark.parametrize("one_round", [0, 1])
def test_a_large_thin_matrix_loses_only_the_rounding_of_int8(new_job, one_round):
    shapes = [(10, 2048), (4096, 4), (10, 256)]
    gradients = random_steps(2, 5, shapes)
    results = reduce_steps(new_job(2), gradients, compression=f"powersgd:one_round={one_round}")
    for step, delivered in enumerate(results[0][0]):
        wide, tall, small = (
            relative_error(got, mean_of(gradients, step, n)) for n, got in enumerate(delivered)
        )
        assert 1e-3 < wide < 0.03
        assert 1e-3 < tall < 0.03
        assert small < 1e-6


def test_only_a_warm_start_remembers_earlier_gradients(new_job):
    def last_of(history, warm_start):
        gradients = [[[normal((40, 56), history)], [normal((40, 56), 9)]]]
        compression = f"{EXACT},error_feedback=0,warm_start={warm_start}"
        return reduce_steps(new_job(1), gradients, compression=compression)[0][0][-1][0]

    assert torch.equal(last_of(1, warm_start=False), last_of(2, warm_start=False))
    assert not torch.equal(last_of(1, warm_start=True), last_of(2, warm_start=True))


ODD_GRADIENTS = {
    "zero": torch.zeros(48, 64),
    "rank one": torch.outer(normal(48, 1), normal(64, 2)),
    "one entry": torch.nn.functional.pad(torch.ones(1, 1), (0, 63, 0, 47)),
    "1e-25": 1e-25 * normal((48, 64), 3),
    "1e12": 1e12 * normal((48, 64), 4),
}


@pytest.mark.parametrize("wire", ["fp32", "int8"])
@pytest.mark.parametrize("kind", ODD_GRADIENTS)
def test_odd_gradients_stay_finite_and_compression_recovers(new_job, kind, wire):
    """The last gradients have the factors' own rank, so a sound compressor passes them whole."""
    ordinary, settings = low_rank((48, 64)), {"compression": f"powersgd:rank={RANK},wire={wire}"}
    steps = [[ODD_GRADIENTS[kind]]] * 5 + [[ordinary]] * (600 if kind == "1e12" else 30)
    [(got, _)] = reduce_steps(new_job(1), [steps], **settings)
    assert all(step[0].isfinite().all() for step in got)
    # A huge gradient drains from the error buffer only while it is larger than the new ones.
    assert relative_error(got[-1][0], ordinary) < (1e-3 if wire == "fp32" else 3e-2)

    weights = normal((48, 64), 0)
    with joined([weights], world_size=1, **settings, **new_job(1)) as client:
        for step in steps[:10]:
            client.step(step)
        arrays = [weights, *(client.read_state(0, key) for key in client.describe_state(0)[1])]
    assert len(arrays) == 3
    assert all(array.isfinite().all() for array in arrays)


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e16])
@pytest.mark.parametrize("per_node", [1, 3])
def test_a_bad_gradient_costs_only_that_workers_share_of_that_step(new_job, bad, per_node):
    """All gradients lie in one space of the factors' rank, so nothing else is lost."""
    left, right = normal((48, RANK), 1), normal((RANK, 64), 2)
    gradients = [
        [
            [left @ normal((RANK, RANK), rank, step) @ right, normal(9, rank, step)]
            for step in range(5)
        ]
        for rank in range(3)
    ]
    gradients[1][2][1][4] = bad

    for got, _ in reduce_steps(new_job(), gradients, per_node=per_node, compression=EXACT):
        for step in range(5):
            counted = gradients[::2] if step == 2 else gradients
            for tensor in range(2):
                assert relative_error(got[step][tensor], mean_of(counted, step, tensor)) < 1e-4
