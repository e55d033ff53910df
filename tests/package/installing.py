"""A new Python environment outside the checkout, and the checks that every install must pass."""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from harness import ROOT, write_data_set

BUILD_S = 1800
PROGRAMS = ("thinwire", "thinwire-server", "thinwire-worker")
# What the manylinux standard lets a wheel take from the system.
SYSTEM_LIBRARY = re.compile(r"lib(c|m|mvec|dl|rt|pthread|z|gcc_s|atomic|stdc\+\+)[.-]")


def git_url(folder):
    """Commits the working tree, edits included, to a new repository."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in ("init -q", "add .", "commit -q --no-gpg-sign -m Snapshot"):
        subprocess.run([*git, *words.split()], check=True)
    return f"git+{folder.as_uri()}"


def check_beside_grpcio(python):
    script = Path(__file__).with_name("beside_grpcio.py")
    for order in (["grpcio", "thinwire"], ["thinwire", "grpcio"]):
        assert python(script, *order).output() == "both work\n"


class Environment:
    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        venv.create(folder, symlinks=True)
        self.packages = next(folder.glob("lib/python*/site-packages"))
        # PyTorch takes gigabytes, so it is borrowed, and pip with it.
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def start(self, *command, **env):
        env |= {"PATH": f"{self.folder}/bin:/usr/bin:/bin", "PYTHONPATH": "", "OMP_NUM_THREADS": 1}
        return self.cluster.start(*command, env=env, cwd=self.folder)

    def python(self, *arguments):
        return self.start("python", *arguments)

    def pip(self, *arguments, **env):
        """Unlike the rest, it has the caller's PATH, where the compilers are."""
        python = self.folder / "bin" / Path(sys.executable).name
        return self.cluster.start(python, "-m", "pip", *arguments, env=env, cwd=self.folder)

    def check(self):
        self._check_libraries()
        self._check_programs()
        check_beside_grpcio(self.python)
        example = self.python(ROOT / "examples/cnn.py", "--steps", 30).result()
        assert example["test_accuracy"] > 0.5

    def _check_libraries(self):
        package = self.packages / "thinwire"
        for binary in [*package.glob("lib/*.so*"), *(package / "bin" / name for name in PROGRAMS)]:
            needs = re.findall(r"(\S+) => (.*)", self.start("ldd", binary).output())
            assert needs
            for name, path in needs:
                is_carried = path.startswith(str(self.packages))
                assert is_carried != bool(SYSTEM_LIBRARY.match(name)), f"{binary}: {name} {path}"
        for carried in (self.packages / "thinwire.libs").iterdir():
            assert re.search(r"-[0-9a-f]{8}\.", carried.name)
        symbols = self.start("nm", "-D", "--defined-only", package / "lib/libthinwire.so.1")
        assert {line.split()[-1][:3] for line in symbols.output().splitlines()} == {"tw_"}

    def _check_programs(self):
        for program in PROGRAMS:
            assert self.start(program, "--version").output().startswith(f"{program} ")
        data = write_data_set(self.folder / "data")
        worker = ["thinwire-worker", "--json", "--data", data, "--steps", 5]
        assert self.start("thinwire", "run", "--", *worker).result()["steps"] == 5
