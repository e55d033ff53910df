#!/usr/bin/env python
"""Runs the program of this name from the thinwire package, where its libraries are."""

import importlib.metadata
import os
import signal
import sys

PROGRAM = "thinwire/bin/@program@"

# Python ignores these, and the program and its children would inherit that.
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
# Importing the package would spend seconds on loading PyTorch.
path = str(importlib.metadata.distribution("thinwire").locate_file(PROGRAM))
os.execv(path, [path, *sys.argv[1:]])
