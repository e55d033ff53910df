"""Tokens and TLS with the real programs, and what a stranger's gRPC client can get."""

import queue

import grpc
import pytest

from harness import Certificates

TRAIN = ["--model", "synthetic:64x64", "--steps", 3]
TOKEN = "correct-horse-battery"
WITH_TOKEN = {"THINWIRE_TOKEN": TOKEN}

PLAIN = {}
TLS_SERVER = {"identity": "server"}
TLS_CLIENT = {"ca": "ca"}
MUTUAL_SERVER = {"identity": "server", "ca": "ca"}
MUTUAL_CLIENT = {"identity": "client", "ca": "ca"}


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


def assert_no_secret_was_printed(cluster):
    for process in cluster.processes:
        assert "horse" not in process.stdout + process.stderr
        assert "PRIVATE KEY" not in process.stdout + process.stderr


def test_training_gives_the_same_bits_however_it_is_secured(cluster, certificates, tmp_path):
    token_file = tmp_path / "token"
    token_file.write_bytes(b"\xef\xbb\xbf" + TOKEN.encode() + b"\r\n")
    setups = [
        (PLAIN, PLAIN),
        (TLS_SERVER, TLS_CLIENT),
        (MUTUAL_SERVER, MUTUAL_CLIENT),
        (
            {"identity": "windows-server", "ca": "windows-ca"},
            {"identity": "windows-client", "ca": "windows-ca"},
        ),
    ]
    hashes = {result["params_hash"] for result in cluster.train(*TRAIN)}
    for server, client in setups:
        servers = cluster.servers(
            2, "--token-file", token_file, *certificates.server_flags(**server)
        )
        env = certificates.client_env(**client) | {"THINWIRE_TOKEN": TOKEN + "\r\n"}
        hashes |= {w.result()["params_hash"] for w in cluster.workers(servers, 2, *TRAIN, env=env)}
    assert len(hashes) == 1
    assert_no_secret_was_printed(cluster)


@pytest.mark.parametrize(
    ("server", "client", "token", "words"),
    [
        (PLAIN, PLAIN, "", "a token is required"),
        (PLAIN, PLAIN, "wrong-horse", "the token is wrong"),
        (MUTUAL_SERVER, MUTUAL_CLIENT, "wrong-horse", "the token is wrong"),
        (TLS_SERVER, PLAIN, TOKEN, "the server uses TLS and this client does not"),
        (PLAIN, TLS_CLIENT, TOKEN, "this client uses TLS and the server does not"),
        ({"identity": "foreign"}, TLS_CLIENT, TOKEN, "the server's certificate is not trusted"),
        ({"identity": "named"}, TLS_CLIENT, TOKEN, "certificate is not for the name 127.0.0.1"),
        (MUTUAL_SERVER, TLS_CLIENT, TOKEN, "demands a client certificate"),
        (MUTUAL_SERVER, {"identity": "foreign", "ca": "ca"}, TOKEN, "this client's certificate"),
    ],
)
def test_a_refusal_is_one_line_with_its_cause(cluster, certificates, server, client, token, words):
    running = cluster.server(*certificates.server_flags(**server), env=WITH_TOKEN)
    env = certificates.client_env(**client) | {"THINWIRE_TOKEN": token}
    worker = cluster.worker([running], *TRAIN, env=env)

    line = worker.failure()  # long before the default timeout: a denial is not retried
    assert words in line
    assert running.address in line
    assert worker.stderr == line + "\n"
    assert running.status is None
    assert_no_secret_was_printed(cluster)


def test_a_second_server_on_a_port_says_so(cluster):
    address = cluster.server().address
    second = cluster.server(listen=address)
    assert f"cannot listen on {address}: Address already in use" in second.failure()
    assert second.stderr.count("\n") == 1


def call_health(channel):
    return channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60)


def channel_to(server, credentials=None):
    options = [("grpc.enable_http_proxy", 0)]
    if credentials:
        return grpc.secure_channel(server.address, credentials, options)
    return grpc.insecure_channel(server.address, options)


def test_health_needs_no_token(cluster, certificates):
    serving = b"\x08\x01"
    with channel_to(cluster.server(env=WITH_TOKEN)) as channel:
        assert [call_health(channel) for _ in range(200)] == [serving] * 200
        with pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary("/thinwire.v2.Shard/Exchange")(b"", timeout=60)
        assert refusal.value.code() == grpc.StatusCode.UNIMPLEMENTED

    server = cluster.server(*certificates.server_flags(**TLS_SERVER), env=WITH_TOKEN)
    trust = grpc.ssl_channel_credentials((certificates.folder / "ca.pem").read_bytes())
    with channel_to(server, trust) as channel:
        assert call_health(channel) == serving


def refusal_of(channel, frame, token):
    """Sends one frame, and keeps the stream open until the server ends it."""
    frames = queue.Queue()
    frames.put(frame)
    exchange = channel.stream_stream("/thinwire.v1.Shard/Exchange")
    call = exchange(iter(frames.get, None), metadata=[("authorization", token)], timeout=60)
    with pytest.raises(grpc.RpcError):
        list(call)
    frames.put(None)
    return call.code().name, call.details()


def test_bad_frames_are_refused_with_a_reason_and_the_server_goes_on(cluster):
    server = cluster.server(env=WITH_TOKEN)
    two_to_the_63 = b"\x80" * 9 + b"\x01"
    cases = [
        (b"\xff\xff", "INVALID_ARGUMENT", "not a protobuf message"),
        (b"\x7a\x01x", "INVALID_ARGUMENT", "a chunk of 1 bytes where 0 are due"),
        (b"\x08" + two_to_the_63, "RESOURCE_EXHAUSTED", f"head of {2**63} bytes is over the limit"),
        (b"\x08\x01\x10" + two_to_the_63, "RESOURCE_EXHAUSTED", f"payload of {2**63} bytes"),
    ]
    with channel_to(server) as channel:
        for frame, code, words in cases:
            assert refusal_of(channel, frame, "Bearer nobody")[0] == "UNAUTHENTICATED"
            got_code, details = refusal_of(channel, frame, f"Bearer {TOKEN}")
            assert got_code == code
            assert words in details
    assert cluster.worker([server], *TRAIN, env=WITH_TOKEN).result()["steps"] == 3
