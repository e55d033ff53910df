"""`thinwire run`, with the real server. Workers are shell scripts unless they must train."""

import fcntl
import json
import os
import pty
import shutil
import signal
import termios
import uuid
from pathlib import Path

import pytest

from harness import BIN, wait_until

SLEEPER = 'sleep 600 & echo "ready $RANK $$"; wait'


class Launcher:
    """Starts `thinwire run`, and finds its descendants by a mark in their environment."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.mark = uuid.uuid4().hex

    def __call__(self, *words, program=BIN / "thinwire", env=None, **options):
        env = {"TEST_MARK": self.mark} | (env or {})
        return self.cluster.start(program, "run", *words, env=env, **options)

    def script(self, text, *flags, **options):
        return self(*flags, "--", "sh", "-c", text, **options)

    def alive(self, name=None):
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            try:
                marked = self.mark.encode() in (folder / "environ").read_bytes()
                if marked and name in (None, (folder / "comm").read_text().strip()):
                    found.append(int(folder.name))
            except OSError:
                continue
        return found

    def only_server(self):
        [pid] = wait_until(lambda: self.alive("thinwire-server"), "a server")
        return pid


@pytest.fixture
def run(cluster):
    return Launcher(cluster)


def environments(process):
    """For workers that each printed their environment on one line."""
    lines = [line.split() for line in process.output().splitlines()]
    found = [dict(word.split("=", 1) for word in line) for line in lines]
    return sorted(found, key=lambda env: env["RANK"])


SHOW = "echo $(env | grep -E '^(THINWIRE_|RANK|WORLD_|LOCAL_|OMP_|OPENBLAS_)')"
NO_THREAD_COUNTS = {"OMP_NUM_THREADS": "", "OPENBLAS_NUM_THREADS": ""}


def test_each_worker_learns_its_place(run):
    stale = {"RANK": 9, "THINWIRE_TOKEN": "old", "THINWIRE_TLS_CA": "ca.pem"} | NO_THREAD_COUNTS
    job = run.script(SHOW, "--workers", 5, "--shards", 3, "--per-node", 2, env=stale)
    envs = environments(job)

    places = [(e["RANK"], e["WORLD_SIZE"], e["LOCAL_RANK"], e["LOCAL_WORLD_SIZE"]) for e in envs]
    assert ["".join(place) for place in places] == ["0502", "1512", "2502", "3512", "4501"]
    [(servers, token)] = {(e["THINWIRE_SERVERS"], e["THINWIRE_TOKEN"]) for e in envs}
    assert len(set(servers.split(","))) == 3
    assert len(token) == 32
    assert not {"THINWIRE_TLS_CA", "THINWIRE_RESUME"} & envs[0].keys()
    share = str(max(len(os.sched_getaffinity(0)) // 5, 1))
    assert envs[0]["OMP_NUM_THREADS"] == envs[0]["OPENBLAS_NUM_THREADS"] == share
    assert job.stderr == ""
    assert not run.alive()

    env = environments(run.script(SHOW, env=NO_THREAD_COUNTS | {"OMP_NUM_THREADS": 7}))[0]
    assert env["THINWIRE_TOKEN"] != token
    assert (env["OMP_NUM_THREADS"], env["OPENBLAS_NUM_THREADS"]) == ("7", "")


def test_arguments_reach_the_command_as_they_are(run):
    words = ["--workers", "a b", "$HOME;*", "", "--"]
    job = run("--workers", 1, "printf", "<%s>", *words)
    assert job.output() == "".join(f"<{word}>" for word in words)


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        ([], 2, "no command"),
        (["--workers", "0", "--", "true"], 2, "--workers"),
        (["--shards", "two", "--", "true"], 2, "--shards"),
        (["--state-dir", "", "--", "true"], 2, "--state-dir"),
        (["--wrokers", "2", "--", "true"], 2, "--wrokers"),
        (["--", "no-such\nprogram"], 1, "cannot start no-such\\x0aprogram: No such file"),
    ],
)
def test_a_mistake_gets_one_line(run, words, status, text):
    job = run(*words)
    assert text in job.failure(status)
    assert job.stderr.count("\n") == 1
    assert not run.alive()


def test_an_unknown_command_is_wrong_usage(cluster):
    assert "'walk'" in cluster.start(BIN / "thinwire", "walk").failure(2)
    assert "run" in cluster.start(BIN / "thinwire", "--help").output()


def test_the_server_is_found_on_the_path_or_named(run, tmp_path):
    alone = shutil.copy(BIN / "thinwire", tmp_path)
    assert run("true", program=alone).wait() == 0
    job = run("true", program=alone, env={"PATH": tmp_path})
    assert "cannot start thinwire-server" in job.failure()


def test_a_server_that_cannot_start_stops_the_job(run, tmp_path):
    (tmp_path / "shard-1").write_text("a file, not a folder")
    job = run.script("echo started", "--shards", 2, "--state-dir", tmp_path)
    assert "server 1 exited with status 1; it could not start" in job.failure()
    assert job.stdout == ""
    assert not run.alive()


@pytest.mark.parametrize(
    ("death", "status", "text"),
    [("exit 7", 7, "exited with status 7"), ("kill -9 $$", 137, "was killed by signal 9")],
)
def test_the_first_failure_is_returned_and_others_may_speak(run, death, status, text):
    script = f"""case $RANK in
        0) sleep 600;;
        1) {death};;
        2) sleep 0.5; echo "my own error" >&2; exit 3;;
    esac"""
    job = run.script(script, "--workers", 3)
    assert job.wait() == status
    assert f"rank 1 {text}" in job.stderr
    assert "my own error" in job.stderr
    assert not run.alive()


def test_an_early_finisher_does_not_stop_the_rest(run):
    assert run.script("[ $RANK = 0 ] || { sleep 2.5; echo late; }").output() == "late\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_leaves_nothing_behind(run, number):
    job = run.script(f"setsid sleep 600 & {SLEEPER}", "--shards", 2)
    job.wait_for("ready 0")
    frozen = int(job.wait_for(r"ready 1 (\d+)\n")[1])
    os.kill(frozen, signal.SIGSTOP)
    job.send_signal(number)
    if number == signal.SIGKILL:
        wait_until(lambda: not run.alive(), "every process to end")
    else:
        assert job.wait() == 128 + number
        assert not run.alive()


def test_a_descendant_that_ignores_sigterm_is_killed(run):
    job = run.script('trap "" TERM; setsid sleep 600 &', "--workers", 1)
    assert job.wait() == 0
    assert not run.alive()


def test_a_terminal_stays_a_terminal_and_ctrl_c_works(run, tmp_path):
    ours, theirs = pty.openpty()
    script = f"""[ -t 0 ] && [ -t 1 ] && [ -t 2 ] || exit 9
        trap 'echo > {tmp_path}/saved; exit 1' INT
        read word; echo > "{tmp_path}/$word"; sleep 600 & wait"""
    job = run.script(
        script,
        "--workers=1",
        **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    os.write(ours, b"typed\n")
    wait_until((tmp_path / "typed").exists, "the worker to read the terminal")
    os.write(ours, b"\x03")
    assert job.wait() == 130
    assert (tmp_path / "saved").exists()
    assert not run.alive()
    os.close(ours)
    os.close(theirs)


def test_a_dead_worker_restarts_with_its_node(run):
    script = """echo "start $RANK $THINWIRE_RESUME"
        if [ -z "$THINWIRE_RESUME" ]; then case $RANK in
            2) sleep 0.3; exit 1;;
            3) sleep 600;;
        esac; fi"""
    job = run.script(script, "--workers", 4, "--per-node", 2, "--restarts", 1)
    starts = sorted(line[len("start ") :].strip() for line in job.output().splitlines())
    assert starts == ["0", "1", "2", "2 1", "3", "3 1"]
    assert "rank 2 exited with status 1; restarting its node (1 of 1)" in job.stderr


@pytest.mark.parametrize(("status", "starts"), [(5, 3), (2, 1)])
def test_restarts_are_bounded_and_wrong_usage_gets_none(run, status, starts):
    job = run.script(f"echo start; exit {status}", "--workers", 1, "--restarts", 2)
    assert "stopping the job" in job.failure(status)
    assert job.stdout.count("start") == starts


def test_a_dead_server_without_state_stops_the_job(run):
    job = run.script(SLEEPER)
    job.wait_for("ready")
    os.kill(run.only_server(), signal.SIGKILL)
    assert "server 0 was killed by signal 9" in job.failure(137)
    assert not run.alive()


def test_a_server_that_keeps_dying_stops_the_job(run, tmp_path):
    job = run.script(SLEEPER, "--state-dir", tmp_path)
    job.wait_for("ready")
    for deaths in range(1, 12):
        os.kill(run.only_server(), signal.SIGKILL)
        job.wait_for(rf"(?s)(server 0 was killed.*?){{{deaths}}}")
    assert "keeps dying" in job.failure(137)


def test_training_outlasts_a_server_and_ends_with_the_same_bits(run, tmp_path):
    train = ["thinwire-worker", "--json", "--model", "synthetic:2048x2048", "--steps", 80]

    def hashes(job):
        return [json.loads(line)["params_hash"] for line in job.output().splitlines()]

    # The programs' folder is not on this PATH: the launcher puts it there.
    undisturbed = hashes(run("--", *train, env={"PATH": os.defpath}))
    job = run("--state-dir", tmp_path / "new" / "state", "--", *train)
    server = run.only_server()
    job.wait_for(r"step \d+/")
    os.kill(server, signal.SIGKILL)
    assert hashes(job) == undisturbed == [undisturbed[0]] * 2
    assert "restarting it" in job.stderr
    assert (tmp_path / "new" / "state" / "shard-0").is_dir()
