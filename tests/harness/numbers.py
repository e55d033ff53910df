"""Seeded tensors, and jobs that are fed fixed gradients."""

import contextlib

import torch
from torch import nn

from harness.threads import run_workers
from thinwire._client import Client


def normal(shape, *seed):
    """Unit-normal values that depend only on the integers of `seed`."""
    generator = torch.Generator().manual_seed(hash(seed) % 2**63)
    return torch.randn(shape, generator=generator)


def relative_error(got, want):
    return float((got.double() - want.double()).norm() / want.double().norm())


def bag(*shapes, dtype=torch.float32):
    """A model that is only parameters, the same ones each time."""
    return nn.ParameterList(normal(shape, -5, i).to(dtype) for i, shape in enumerate(shapes))


@contextlib.contextmanager
def joined(tensors, **options):
    """A client with these tensors. It finishes unless the block raises."""
    client = Client(**options)
    try:
        for number, tensor in enumerate(tensors):
            client.add_tensor(f"t{number}", tensor)
        client.join()
        yield client
        client.finish()
    finally:
        client.destroy()


def reduce_steps(job, gradients, *, per_node=1, after=lambda client: None, **options):
    """Runs a job that only reduces. gradients[rank][step] lists that step's tensors.

    Returns, for each rank, what it got in the same layout, and what `after` said at the end.
    """

    def work(rank):
        place = {"rank": rank, "local_rank": rank % per_node, "local_size": per_node}
        shapes = gradients[rank][0]
        settings = {"optimizer": "none", "world_size": len(gradients), **place, **job, **options}
        with joined(shapes, **settings) as client:
            got = [[gradient.clone() for gradient in step] for step in gradients[rank]]
            for step in got:
                client.step(step)
            return got, after(client)

    return run_workers(len(gradients), work)


def mean_of(gradients, step, tensor=0):
    return torch.stack([own[step][tensor].double() for own in gradients]).mean(0)
