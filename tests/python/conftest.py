import contextlib
import os
from pathlib import Path

import pytest

from harness import ROOT, Cluster, addresses

HERE = Path(__file__).parent


@pytest.fixture
def servers(cluster, monkeypatch):
    """Two shards, named in THINWIRE_SERVERS. Workers that a test leaves behind are dropped."""
    from thinwire import _job

    named = addresses(cluster.servers(2))
    monkeypatch.setenv("THINWIRE_SERVERS", named)
    yield named
    for job in list(_job._open):
        job.client.interrupt()
        _job._open.remove(job)


@pytest.fixture(scope="session")
def zygote(tmp_path_factory):
    reader, writer = os.pipe()
    path = os.pathsep.join(str(ROOT / folder) for folder in ("python", "tests"))
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("zygote"))) as own:
        own.python("-u", HERE / "zygote.py", env={"PYTHONPATH": path}, stdin=reader)
        os.close(reader)
        yield writer
        os.close(writer)


@pytest.fixture
def forks(zygote, cluster, servers):
    from forking import Forks

    return Forks(zygote, cluster, servers)
