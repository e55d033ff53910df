"""Each optimizer, stepped by real servers, against torch.optim."""

import itertools

import pytest
import torch
from torch import optim

import thinwire
from harness.numbers import bag, normal, reduce_steps

SHAPES = [(24, 37), (19,), ()]
STEPS = 100


def grid(kind, fixed=None, **axes):
    for values in itertools.product(*axes.values()):
        yield kind, {**(fixed or {}), **dict(zip(axes, values, strict=True))}


BOTH = (False, True)
DECAY = (0, 0.1)
CASES = [
    *((kind, {}) for kind in (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.Adadelta)),
    *((kind, {}) for kind in (optim.Adamax, optim.RMSprop, optim.Rprop)),
    *grid(
        optim.SGD,
        {"lr": 0.01, "momentum": 0.9},
        dampening=(0, 0.5),
        weight_decay=DECAY,
        maximize=BOTH,
    ),
    *grid(
        optim.SGD,
        {"lr": 0.01, "momentum": 0.8, "nesterov": True},
        weight_decay=DECAY,
        maximize=BOTH,
    ),
    *grid(
        optim.Adam,
        {"betas": (0.8, 0.95), "eps": 1e-4},
        amsgrad=BOTH,
        weight_decay=DECAY,
        maximize=BOTH,
    ),
    *grid(optim.Adam, {"weight_decay": 0.1, "decoupled_weight_decay": True}, amsgrad=BOTH),
    *grid(
        optim.AdamW,
        {"lr": 3e-3, "betas": (0.4, 0.99)},
        amsgrad=BOTH,
        weight_decay=DECAY,
        maximize=BOTH,
    ),
    *grid(
        optim.Adagrad,
        {"lr_decay": 0.05, "eps": 1e-6},
        initial_accumulator_value=(0, 0.5),
        weight_decay=DECAY,
        maximize=BOTH,
    ),
    *grid(optim.Adadelta, {"lr": 0.5, "rho": 0.8, "eps": 1e-5}, weight_decay=DECAY, maximize=BOTH),
    *grid(optim.Adamax, {"betas": (0.7, 0.9), "eps": 1e-5}, weight_decay=DECAY, maximize=BOTH),
    *grid(
        optim.RMSprop,
        {"lr": 1e-3, "alpha": 0.9},
        momentum=(0, 0.7),
        centered=BOTH,
        weight_decay=DECAY,
        maximize=BOTH,
    ),
    *grid(optim.Rprop, {"etas": (0.4, 1.1), "step_sizes": (1e-4, 0.05)}, maximize=BOTH),
]


def train(model, optimizer, gradient_of):
    for step in range(STEPS):
        for number, parameter in enumerate(model):
            parameter.grad = gradient_of(step, number).to(parameter.dtype)
        optimizer.step()
    states = optimizer.state_dict()["state"]
    arrays = {(n, key): value for n, state in states.items() for key, value in state.items()}
    arrays = {name: value for name, value in arrays.items() if value is not None}
    return arrays | {(n, "weights"): parameter.detach() for n, parameter in enumerate(model)}


def assert_as_torch(got, kind, options, gradient_of, shapes):
    """Within 1e-6; or, where values are too large for that, as close to float64 as torch is."""
    single, double = (bag(*shapes, dtype=dtype) for dtype in (torch.float32, torch.float64))
    want = train(single, kind(single, **options), gradient_of)
    assert got.keys() == want.keys()
    missed = [name for name in want if not (got[name] - want[name]).abs().max() <= 1e-6]
    if not missed:
        return
    exact = train(double, kind(double, **options), gradient_of)
    for name in missed:
        ours, theirs = ((run[name].double() - exact[name]).abs().max() for run in (got, want))
        one_rounding = torch.finfo(torch.float32).eps * exact[name].abs().max()
        assert ours <= 1.25 * theirs + one_rounding, name


def name_of(case):
    return ",".join([case[0].__name__, *(f"{k}={v}" for k, v in case[1].items())]).replace(" ", "")


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_both_replies_give_the_numbers_of_torch(new_job, case):
    kind, options = case
    gradients = [
        [normal(shape, step, n) for n, shape in enumerate(SHAPES)] for step in range(STEPS)
    ]

    def gradient_of(step, number):
        return gradients[step][number].clone()

    results = []
    for reply in ("factors", "dense"):
        model = bag(*SHAPES)
        optimizer = thinwire.DistributedOptimizer(
            kind(model, **options), model, compression=None, reply=reply, **new_job(1)
        )
        results.append(train(model, optimizer, gradient_of))
        optimizer.close()

    assert_as_torch(results[0], kind, options, gradient_of, SHAPES)
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)


@pytest.mark.parametrize("case", CASES[:8], ids=name_of)
def test_the_fused_step_is_the_step_on_the_expanded_factors(new_job, case):
    kind, options = case
    gradients = [[normal((48, 70), step)] for step in range(STEPS)]
    [(expanded, _)] = reduce_steps(new_job(1), [gradients], compression="powersgd:rank=4")
    model = bag((48, 70))
    optimizer = thinwire.DistributedOptimizer(
        kind(model, **options), model, compression=thinwire.PowerSGD(rank=4), **new_job(1)
    )
    got = train(model, optimizer, lambda step, _: gradients[step][0])
    optimizer.close()

    assert torch.linalg.matrix_rank(expanded[-1][0]) == 4
    assert_as_torch(got, kind, options, lambda step, _: expanded[step][0].clone(), [(48, 70)])
