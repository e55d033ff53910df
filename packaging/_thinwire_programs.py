"""The wheel's commands. Each becomes the program of its name in the thinwire package.

This module lies outside the package, whose import would spend seconds on loading PyTorch.
"""

import functools
import os
import signal
import sys


def _become(name: str) -> None:
    # Python ignores these, and the program and its children would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    path = os.path.join(os.path.dirname(__file__), "thinwire", "bin", name)
    os.execv(path, [path, *sys.argv[1:]])


cli = functools.partial(_become, "thinwire")
server = functools.partial(_become, "thinwire-server")
worker = functools.partial(_become, "thinwire-worker")
