"""`make test-huge-tensor`: one tensor of more than 2^31 bytes, from upload to export."""

import torch
from safetensors import safe_open

from harness.numbers import joined, normal

SIDE = 23200


def test_it_is_trained_stored_recovered_and_exported(cluster, tmp_path):
    left, right = normal(SIDE, 1), normal(SIDE, 2)
    weight = torch.outer(left, right)
    assert weight.nbytes > 2**31

    state = ["--state-dir", tmp_path / "state"]
    server = cluster.server(*state)
    options = {"optimizer": "sgd:lr=0.5", "compression": "powersgd:rank=1,wire=fp32"}
    with joined([weight], servers=server.address, job="huge", **options) as client:
        # A gradient of rank 1 loses nothing, so each step halves the weights.
        for _ in range(2):
            client.step([weight])
    server.kill()

    path = tmp_path / "model.safetensors"
    again = cluster.server(*state)
    again.wait_for("listening on", timeout=600)
    command = ["thinwire", "export", "--servers", again.address, "--job", "huge", "-o", path]
    cluster.start(*command).output(timeout=600)

    with safe_open(path, "pt") as exported:
        assert exported.metadata()["step"] == "2"
        stored = exported.get_slice("t0")
        for first in range(0, SIDE, 800):
            rows = slice(first, first + 800)
            assert torch.equal(stored[rows], weight[rows])
            assert torch.allclose(weight[rows], torch.outer(left[rows], right) / 4, atol=1e-3)
