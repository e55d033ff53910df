"""What a newcomer runs into: start order, taken ports, big tensors, typos and bad files."""

import gzip
import signal
import struct
import time

import numpy as np
import pytest

from harness import idx_bytes, write_data_set

TINY = ["--model", "synthetic:64x64"]
ENDLESS = [*TINY, "--steps", 10**9]


def only_line(process, status=1):
    line = process.failure(status)
    assert process.stderr == line + "\n"
    assert process.stdout == ""
    return line


def test_workers_may_start_before_their_server(cluster):
    address = cluster.unused_address()
    workers = cluster.workers([address], 2, *TINY, "--steps", 3)
    time.sleep(5)
    cluster.server(listen=address)
    assert [worker.result()["steps"] for worker in workers] == [3, 3]


def test_no_server_is_a_timed_error_that_names_the_address(cluster):
    absent = cluster.unused_address()
    worker = cluster.worker([cluster.server(), absent], *TINY, "--timeout", 2)
    assert absent in only_line(worker)


def test_a_taken_port_is_named(cluster):
    first = cluster.server()
    assert first.address in only_line(cluster.server(listen=first.address))
    assert cluster.worker([first], *TINY, "--steps", 1).result()["steps"] == 1


@pytest.mark.parametrize("flags", [[], ["--compression", "none", "--reply", "dense"]], ids=str)
def test_a_tensor_of_64_mb_needs_no_settings(cluster, flags):
    first, second = cluster.train("--model", "synthetic:4096x4096", "--steps", 2, *flags)
    assert first["params_hash"] == second["params_hash"]


def test_a_dead_server_is_named(cluster):
    servers = cluster.servers(2)
    workers = cluster.workers(servers, 2, *ENDLESS, "--timeout", 3)
    workers[0].wait_for("step 1/")
    servers[1].kill()
    for worker in workers:
        assert servers[1].address in worker.failure()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=str)
def test_a_worker_ended_by_a_signal_has_not_finished_and_is_named(cluster, number):
    [server] = servers = cluster.servers(1)
    survivor, victim = cluster.workers(servers, 2, *ENDLESS, "--timeout", 3)
    victim.wait_for("step 1/")
    victim.send_signal(number)
    if number != signal.SIGKILL:
        assert "interrupted" in victim.failure()
    assert "rank 1" in survivor.failure()
    assert server.status is None


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--nonsense", "--nonsense"),
        ("stray", "'stray'"),
        ("--steps", "--steps"),
        ("--steps ten", "--steps: 'ten'"),
        ("--steps 1 --epochs 1", "not both"),
        ("--batch 0", "--batch: '0'"),
        ("--timeout -1", "--timeout: '-1'"),
        ("--device tpu", "'tpu'"),
        ("--model resnet:50", "'resnet'"),
        ("--model synthetic:8 --epochs 1", "--epochs"),
        ("--optimizer lion", "lion"),
        ("--optimizer none", "optimizer"),
        ("--optimizer adamw:rate=1", "rate"),
        ("--optimizer adamw:lr=fast", "fast"),
        ("--compression gzip", "gzip"),
        ("--compression powersgd:rank=129", "129"),
        ("--compression powersgd:wire=int4", "int4"),
        ("--reply sparse", "sparse"),
        ("--servers 127.0.0.1:port", "127.0.0.1:port"),
    ],
)
def test_a_wrong_flag_gets_one_line_and_status_2(cluster, flags, cause):
    worker = cluster.worker([cluster.unused_address()], "--timeout", 1, *flags.split())
    assert cause in only_line(worker, 2)


def flip_checksum(data):
    packed = bytearray(gzip.compress(data))
    packed[-8] ^= 1
    return packed


IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
DAMAGE = {
    "missing": (LABELS, None, f"/{LABELS}, gzipped or not"),
    "empty": (IMAGES, lambda data: b"", f"{IMAGES}: truncated"),
    "cut": (IMAGES, lambda data: data[:-1], f"{IMAGES}: truncated"),
    "cut gzip": (IMAGES, lambda data: gzip.compress(data)[:999], f"{IMAGES}: truncated"),
    "cut gzip trailer": (IMAGES, lambda data: gzip.compress(data)[:-3], f"{IMAGES}: truncated"),
    "bad checksum": (IMAGES, flip_checksum, f"{IMAGES}: the gzip stream is damaged"),
    "web page": (IMAGES, lambda data: b"<html>404</html>", f"{IMAGES}: not an IDX"),
    "too large": (IMAGES, lambda data: data[:4] + struct.pack(">3I", *[9999] * 3), "limit of 4"),
    "few labels": (LABELS, lambda data: idx_bytes(np.zeros(9)), "512 images but 9 labels"),
    "other size": (IMAGES, lambda data: idx_bytes(np.zeros((512, 2, 2))), "have 4 pixels but"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_data_file_gets_one_line(cluster, tmp_path, kind):
    name, damage, cause = DAMAGE[kind]
    path = write_data_set(tmp_path) / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    worker = cluster.worker([cluster.unused_address()], "--timeout", 1, "--data", tmp_path)
    assert cause in only_line(worker)
