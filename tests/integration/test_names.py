"""Host names and addresses, in a private network whose only name service is a file of ours."""

import os
import re
import time

import pytest

from harness import BIN, Certificates, Server

TRAIN = ["--model", "synthetic:64x64"]
SLOW_TRAIN = ["--model", "synthetic:2048x2048", "--steps", 80]

SETUP = """set -e
PATH=$PATH:/usr/sbin:/sbin
ip link set lo up
mount --bind "$1" /etc/hosts
mount --bind "$2" /etc/nsswitch.conf
if [ -d /run/nscd ]; then mount -t tmpfs none /run/nscd; fi
echo ready
exec sleep 600
"""


class Network:
    """A network and mount namespace, and the programs that run in it."""

    def __init__(self, cluster, folder):
        self.cluster = cluster
        self.hosts = folder / "hosts"
        self.set_names({})
        switch = folder / "nsswitch.conf"
        switch.write_text("hosts: files\n")
        unshare = cluster.unshare("--net", "--mount")
        self.holder = cluster.start(*unshare, "sh", "-c", SETUP, "sh", self.hosts, switch)
        self.holder.wait_for("ready")

    def set_names(self, names):
        """Rewrites the file in place, since the mount holds on to its inode."""
        self.hosts.write_text("".join(f"{ip} {name}\n" for ip, name in names.items()))

    def start(self, *command, **options):
        user = ["-U", "--preserve-credentials"] if os.geteuid() else []
        enter = ["nsenter", "--target", self.holder.pid, *user, "-n", "-m"]
        return self.cluster.start(*enter, *command, **options)

    def server(self, listen, *flags, **options):
        command = [BIN / "thinwire-server", "--listen", listen, *flags]
        return self.start(*command, kind=Server, **options)

    def worker(self, servers, *flags, **options):
        command = [BIN / "thinwire-worker", "--json", "--servers", servers, *TRAIN, *flags]
        return self.start(*command, **options)


@pytest.fixture
def network(cluster, tmp_path):
    return Network(cluster, tmp_path)


def test_a_list_may_mix_names_spaces_and_both_kinds_of_address(network):
    # Only the second address of "twin" has a server.
    network.set_names({"::1": "twin", "127.0.0.5": "twin", "127.0.0.6": "alias"})
    listens = ["127.0.0.5:7001", "[::1]:7002", "127.0.0.6:7878", "alias:7003"]
    assert [network.server(listen).address for listen in listens] == listens
    worker = network.worker(" twin:7001 , [::1]:7002 alias,\t127.0.0.6:7003\r\n", "--steps", 3)
    assert worker.result()["steps"] == 3


def test_beyond_loopback_a_server_needs_a_guard(network, tmp_path):
    for listen in ["0.0.0.0:7000", "[::]:7000", ":7000"]:
        refused = network.server(listen)
        assert refused.wait() != 0
        assert re.fullmatch(r".*beyond loopback.*--insecure\n", refused.stderr)

    mutual = Certificates(tmp_path).server_flags("server", "ca")
    assert network.server("0.0.0.0:7001", "--insecure").address == "0.0.0.0:7001"
    assert network.server("[::]:7002", env={"THINWIRE_TOKEN": "t"}).address == "[::]:7002"
    assert network.server(":7003", *mutual).address == "0.0.0.0:7003"
    worker = network.worker("[::1]:7001,127.0.0.1:7002", "--steps", 3, env={"THINWIRE_TOKEN": "t"})
    assert worker.result()["steps"] == 3


def test_a_server_names_an_address_that_it_cannot_have(network):
    assert "cannot resolve the host name" in network.server("shard.test:7000").failure()
    assert "not an address of this machine" in network.server("10.9.9.9:1", "--insecure").failure()


def test_a_certificate_is_checked_against_the_name_that_the_worker_uses(network, tmp_path):
    certificates = Certificates(tmp_path)
    network.set_names({"127.0.0.2": "shard.test other.test"})
    network.server("127.0.0.2:7878", *certificates.server_flags("named")).wait_for("listening")
    env = certificates.client_env(ca="ca")
    assert network.worker("shard.test", "--steps", 3, env=env).result()["steps"] == 3
    assert "not for the name other.test" in network.worker("other.test", env=env).failure()


def test_a_name_that_never_resolves_is_a_timed_error(network):
    line = network.worker("shard.test", "--timeout", 1).failure()
    assert "shard.test:7878" in line
    assert "cannot resolve the host name" in line


def test_a_name_that_resolves_late_is_waited_for(network):
    network.server("127.0.0.2:7878").wait_for("listening")
    worker = network.worker("shard.test", "--steps", 3)
    worker.wait_for("shard.test:7878.*cannot resolve")  # it says so after ten seconds
    network.set_names({"127.0.0.2": "shard.test"})
    assert worker.result(timeout=5)["steps"] == 3


def test_a_worker_follows_a_name_that_moves(network, tmp_path):
    state = ["--state-dir", tmp_path / "state"]
    network.set_names({"127.0.0.2": "shard.test"})
    old = network.server("127.0.0.2:7878", *state)
    worker = network.worker("shard.test", *SLOW_TRAIN)
    worker.wait_for(r"step \d+/")
    old.kill()
    time.sleep(1)  # for the worker to fail on the old address a few times
    progress = worker.stderr.count(": step ")
    assert worker.status is None

    network.server("127.0.0.3:7878", *state).wait_for("listening")
    network.set_names({"127.0.0.3": "shard.test"})
    worker.wait_for(rf"(?s)(: step .*?){{{progress + 1}}}", timeout=5)
    assert worker.result()["steps"] == 80
