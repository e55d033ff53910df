"""`cmake --install`, and the C example built against what it installs."""

import contextlib
import re
import shlex

import pytest

from harness import BUILD, ROOT, Cluster

EXAMPLE = ROOT / "examples" / "train.c"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installed tree, moved after it was installed."""
    folder = tmp_path_factory.mktemp("install")
    with contextlib.closing(Cluster(folder)) as cluster:
        cluster.start("cmake", "--install", BUILD, "--prefix", folder / "first").output()
    return (folder / "first").rename(folder / "moved")


@pytest.fixture
def library(prefix):
    [path] = prefix.rglob("libthinwire.so")
    return path


def check_example(cluster, prefix, program):
    run = [prefix / "bin" / "thinwire", "run", "--workers", 2, "--", program]
    losses = [float(x) for x in re.findall(r"loss (\S+)", cluster.start(*run).output())]
    assert losses[-1] < 0.01 < losses[0]


def test_the_library_exports_its_header_and_nothing_else(cluster, prefix, library):
    symbols = cluster.start("nm", "-D", "--defined-only", "-j", library).output().split()
    header = (prefix / "include" / "thinwire.h").read_text()
    assert sorted(symbols) == sorted(re.findall(r"^TW_API .*?\b(tw_\w+)\(", header, re.MULTILINE))


def test_the_programs_run_on_the_installed_library(cluster, prefix):
    programs = prefix / "bin"
    assert {p.name for p in programs.iterdir()} == {
        "thinwire",
        "thinwire-server",
        "thinwire-worker",
    }
    worker = programs / "thinwire-worker"
    assert f"libthinwire.so.1 => {prefix}/" in cluster.start("ldd", worker).output()

    flags = ["--model", "synthetic:8", "--steps", 2, "--json"]
    assert cluster.start(programs / "thinwire", "run", "--", worker, *flags).result()["steps"] == 2


def test_the_example_builds_with_pkg_config(cluster, prefix, library, tmp_path):
    search = {"PKG_CONFIG_PATH": library.parent / "pkgconfig"}
    flags = cluster.start("pkg-config", "--cflags", "--libs", "thinwire", env=search).output()
    build = ["cc", "-std=c99", "-O2", "-Wall", "-Wextra", "-Werror", EXAMPLE, *shlex.split(flags)]
    cluster.start(*build, f"-Wl,-rpath,{library.parent}", "-o", tmp_path / "train").output()
    check_example(cluster, prefix, tmp_path / "train")
    assert len(EXAMPLE.read_text().splitlines()) < 80


def test_the_example_builds_with_find_package(cluster, prefix, tmp_path):
    options = ["-GNinja", "-DCMAKE_BUILD_TYPE=Release", f"-DCMAKE_PREFIX_PATH={prefix}"]
    cluster.start("cmake", "-S", EXAMPLE.parent, "-B", tmp_path, *options).output()
    cluster.start("cmake", "--build", tmp_path).output()
    check_example(cluster, prefix, tmp_path / "train")
