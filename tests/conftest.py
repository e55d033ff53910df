"""Fixtures for the tests that launch real programs, from the build that THINWIRE_BUILD names."""

import contextlib
import os

import pytest

from harness import Cluster, write_data_set
from harness.cluster import LIBRARY

# For the tests that use the Python package in this process.
os.environ |= {"THINWIRE_LIBRARY": str(LIBRARY), "OMP_NUM_THREADS": "1"}


@pytest.fixture
def cluster(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("processes"))) as processes:
        yield processes


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    """A folder for --data: 512 images of 12 x 12 in 4 classes. Do not change it."""
    return write_data_set(tmp_path_factory.mktemp("data"))
