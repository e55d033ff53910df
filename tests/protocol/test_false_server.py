"""A worker whose server sends nonsense. A relay spoils one kind of message from a real server."""

import contextlib
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from harness.wire import Peer, frames_of, packets_of, pb, services, with_heartbeats


def in_background(function):
    def run():
        with contextlib.suppress(grpc.RpcError):
            function()

    threading.Thread(target=run, daemon=True).start()


class Relay(services.ShardServicer):
    def __init__(self, server, kind, spoil):
        self.server, self.kind, self.spoil = server, kind, spoil

    def Exchange(self, requests, context):
        replies = queue.Queue()
        context.add_callback(lambda: replies.put(None))

        def pass_down():
            for message, payload in upstream.packets:
                spoilt = self.spoil(message, payload) if message.HasField(self.kind) else None
                for frame in frames_of(*spoilt or (message, payload)):
                    replies.put(frame)
            replies.put(None)

        with Peer(self.server) as upstream:
            in_background(lambda: [upstream.send_packet(*p) for p in packets_of(requests)])
            in_background(pass_down)
            yield from with_heartbeats(replies)


def merged(**kind):
    """Sets fields, and appends to lists."""
    return lambda message, _: message.MergeFrom(pb.Message(**kind))


CASES = {
    "not protobuf": ("welcome", lambda *_: (b"\xff\xff", b"")),
    "unexpected message: push": ("joined", lambda *_: (pb.Message(push={}), b"")),
    "a member missing": ("opened", lambda m, _: m.opened.ClearField("intent")),
    "an unknown call": ("opened", merged(opened={"intent": {"op": 9}})),
    "bytes of payload, expected": ("reply", lambda m, payload: (m, payload[:-4])),
    "has no block 99": ("reply", merged(reply={"blocks": [99]})),
    "out of order": ("reply", merged(reply={"turn": 77})),
    "part 4000000000": ("reply", merged(reply={"part": 4000000000})),
    "first\\x0asecond": (
        "joined",
        lambda *_: (pb.Message(failure={"status": 1, "text": "first\nsecond"}), b""),
    ),
}


@pytest.mark.parametrize("cause", CASES)
def test_a_malformed_reply_gives_the_worker_one_line(cluster, cause):
    relay = grpc.server(ThreadPoolExecutor(4))
    services.add_ShardServicer_to_server(Relay(cluster.server(), *CASES[cause]), relay)
    port = relay.add_insecure_port("127.0.0.1:0")
    relay.start()
    try:
        worker = cluster.worker([f"127.0.0.1:{port}"], "--model", "synthetic:64x64", "--steps", 2)
        assert worker.wait() in (1, 2)
    finally:
        relay.stop(None).wait()
    assert cause in worker.stderr.splitlines()[-1]
    assert not worker.stdout
