"""Three real servers that all of these tests share, each test with jobs of its own."""

import contextlib
import itertools

import pytest

from harness import Cluster
from harness.cluster import addresses

job_numbers = itertools.count()


@pytest.fixture(scope="session")
def new_job(tmp_path_factory):
    """Gives the keywords `servers` and `job` for a job that does not exist yet."""
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("servers"))) as cluster:
        servers = cluster.servers(3, "--quiet")
        yield lambda shards=2: {
            "servers": addresses(servers[:shards]),
            "job": f"job{next(job_numbers)}",
            "timeout": 60,
        }
