"""Fixtures for the tests that launch real programs, from the build that THINWIRE_BUILD names."""

import contextlib
import gc
import logging
import os
import signal

import pytest

from harness import Cluster, write_data_set
from harness.cluster import LIBRARY

# For the tests that use the Python package in this process.
os.environ |= {"THINWIRE_LIBRARY": str(LIBRARY), "OMP_NUM_THREADS": "1"}


def pytest_collection_finish():
    """Each DistributedOptimizer looks through all objects once, and need not see the imports'."""
    import torch._dynamo  # noqa: F401

    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()
    # Workers that a test left open would report their servers as lost, after the summary.
    logging.disable()


# `nohup` and a shell's `&` ignore these, and every child would inherit that. A signal that has a
# handler is back at its default in a new program, and still does nothing here.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture
def cluster(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("processes"))) as processes:
        yield processes


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    """A folder for --data: 512 images of 12 x 12 in 4 classes. Do not change it."""
    return write_data_set(tmp_path_factory.mktemp("data"))
