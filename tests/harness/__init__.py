"""What the tests that launch real programs share. tests/conftest.py has the fixtures."""

from harness.certificates import Certificates
from harness.cluster import BIN, BUILD, FASHION_MNIST, ROOT, Cluster, Server, addresses
from harness.idx import idx_bytes, write_data_set
from harness.process import Process, wait_until
from harness.threads import run_workers

__all__ = [
    "BIN",
    "BUILD",
    "FASHION_MNIST",
    "ROOT",
    "Certificates",
    "Cluster",
    "Process",
    "Server",
    "addresses",
    "idx_bytes",
    "run_workers",
    "wait_until",
    "write_data_set",
]
