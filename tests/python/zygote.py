"""Imports torch once, and forks a process for each request on stdin.

A child runs its script as Python would, and leaves through the interpreter's own exit.
"""

import gc
import json
import os
import runpy
import signal
import sys
from pathlib import Path

import pytest  # noqa: F401
import torch._dynamo  # noqa: F401 (making any optimizer imports it)


def publish(path, number):
    path.with_suffix(".part").write_text(str(number))
    path.with_suffix(".part").rename(path)


def serve():
    """Returns a request in each child, and None in the zygote."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()  # or each child's collector would copy every page
    for line in sys.stdin:
        request = json.loads(line)
        stem = Path(request["stem"])
        if os.fork() != 0:
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        child = os.fork()
        if child == 0:
            os.setsid()
            publish(stem.with_suffix(".pid"), os.getpid())
            return request
        publish(stem.with_suffix(".status"), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        os._exit(0)
    return None


if request := serve():
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(request["stem"] + ".out", os.O_WRONLY), 1)
    os.dup2(os.open(request["stem"] + ".err", os.O_WRONLY), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ |= request["env"]
    sys.argv = request["command"]
    runpy.run_path(sys.argv[0], run_name="__main__")
