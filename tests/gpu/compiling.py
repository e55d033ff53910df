"""Compiles changed copies of the kernels with the build's own commands."""

import json
import shlex
import subprocess
from pathlib import Path

from harness import BUILD, ROOT

KERNELS = ROOT / "kernels" / "cuda"


def commands_of(target):
    """Each source's name in a CMake target, with its command and its object file."""
    found = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        if f"/{target}.dir/" in entry["command"]:
            words = shlex.split(entry["command"])
            output = Path(entry["directory"], words[words.index("-o") + 1])
            found[Path(entry["file"]).name] = (words, output)
    return found


def recompile(words, source, output, *flags, drop=()):
    """Runs a command on another source, less the words that start with any of `drop`."""
    words = list(words)
    words[words.index("-c") + 1] = source
    words[words.index("-o") + 1] = output
    kept = [str(word) for word in words[1:] if not str(word).startswith(drop)]
    return subprocess.run(
        [words[0], *map(str, flags), *kept], cwd=BUILD, capture_output=True, text=True, check=False
    )
