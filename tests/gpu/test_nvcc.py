"""What nvcc makes of the kernels, and how the real plugin behaves. None of it runs on a GPU."""

import re
import subprocess

import pytest
from compiling import KERNELS, commands_of, recompile

from harness import BUILD

PLUGIN = BUILD / "lib" / "libthinwire_cuda.so"
ARCHITECTURES = ("--gpu-", "--generate-code")
INEXACT = re.compile(r"\S*\.(?:approx|ftz|full)\b\S*")

pytestmark = pytest.mark.skipif(not PLUGIN.exists(), reason="no GPU support: nvcc was not found")


def ptx_of(name, folder, *flags, drop=()):
    words, _ = commands_of("thinwire_cuda")[name]
    output = folder / "kernels.ptx"
    drop = ("-c", *ARCHITECTURES, *drop)
    built = recompile(words, KERNELS / name, output, "--ptx", "-arch=sm_75", *flags, drop=drop)
    assert built.returncode == 0, built.stderr
    return output.read_text()


@pytest.mark.parametrize("name", ["step.cu", "expand.cu", "codec.cu"])
def test_kernels_that_promise_the_cpus_bits_round_every_operation(tmp_path, name):
    ptx = ptx_of(name, tmp_path)
    assert not INEXACT.findall(ptx)
    # The assembler may fuse an addition or a multiplication that names no rounding.
    assert not re.findall(r"\b(?:add|sub|mul|mad)\.f32", ptx)
    assert "mul.rn.f32" in ptx


def test_fast_math_would_be_noticed(tmp_path):
    exact = ("--fmad", "--ftz", "--prec")
    assert INEXACT.findall(ptx_of("codec.cu", tmp_path, "--use_fast_math", drop=exact))


def test_every_pass_has_wide_accesses_and_no_atomics(tmp_path):
    kernels = ptx_of("compress.cu", tmp_path).split(".entry ")[1:]
    passes = [kernel for kernel in kernels if "project_kernel" in kernel.partition("(")[0]]
    assert len(passes) == 2
    for kernel in passes:
        assert re.search(r"ld\.global\S*\.v4\.", kernel)
        assert not re.search(r"\b(?:atom|red)\.|\.local", kernel)


def test_a_spill_fails_a_strict_build(tmp_path):
    words, _ = commands_of("thinwire_cuda")["compress.cu"]
    source = tmp_path / "cramped.cu"
    # Eight resident blocks leave a thread too few registers for its sums.
    source.write_text((KERNELS / "compress.cu").read_text().replace("THREADS, 2)", "THREADS, 8)"))
    built = recompile(words, source, tmp_path / "cramped.o", "-arch=sm_80", drop=ARCHITECTURES)
    assert "spilled to local memory" in built.stdout + built.stderr
    # As with any warning, a user's build goes on: their nvcc may count registers differently.
    strict = "THINWIRE_WERROR:BOOL=ON" in (BUILD / "CMakeCache.txt").read_text()
    assert (built.returncode != 0) == strict


@pytest.mark.parametrize(
    ("file", "symbol"),
    [(PLUGIN.name, "tw_cuda_plugin"), ("libthinwire-worker-cuda.so", "tw_backend_plugin_open")],
)
def test_a_plugin_exports_its_entry_and_needs_no_cuda_library(file, symbol):
    def read(*command):
        return subprocess.check_output([*command, BUILD / "lib" / file], text=True)

    assert read("nm", "--dynamic", "--defined-only", "--format=just-symbols").split() == [symbol]
    assert not re.findall(r"NEEDED.*(?:libcu|nccl|emulator)", read("readelf", "--dynamic"))
