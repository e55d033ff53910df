"""Kernels with one barrier or one bounds check removed, which gpu_check must then fail."""

import shutil
import subprocess
from typing import NamedTuple

from compiling import KERNELS, commands_of, recompile

from harness import BUILD

BARRIER = "__syncthreads();"


class Mutant(NamedTuple):
    file: str
    old: str
    new: str
    unit: str  # the .cu file to rebuild
    parts: str  # of gpu_check
    occurrence: int = 0

    def __str__(self):
        return f"{self.file}:{self.old}#{self.occurrence}"


def barriers(file, unit, parts):
    count = (KERNELS / file).read_text().count(BARRIER)
    return [Mutant(file, BARRIER, ";", unit, parts, i) for i in range(count)]


def bound(file, condition, unit, parts, now="true"):
    return Mutant(file, condition, now, unit, parts)


BARRIERS = [
    *barriers("launch.cuh", "arrays.cu", "squares"),
    *barriers("compress.cu", "compress.cu", "backproject project"),
    *barriers("product.cuh", "expand.cu", "subtract"),
]

BOUNDS = [
    bound("patch.cuh", "j < width", "expand.cu", "subtract"),
    bound("patch.cuh", "index(i, j) < end", "expand.cu", "subtract"),
    bound("patch.cuh", "exists(N - 1, 3)", "expand.cu", "subtract"),
    bound("patch.cuh", "stride % 4 == 0", "expand.cu", "subtract"),
    bound("patch.cuh", "(uintptr_t)(array + first) % (4 * sizeof(T)) == 0", "arrays.cu", "copy"),
    bound("tile.cuh", "threadIdx.x < RANKS * QUADS", "step.cu", "step"),
    bound("tile.cuh", "k < from.rank", "expand.cu", "subtract"),
    bound("tile.cuh", "row < from.length", "compress.cu", "project"),
    bound("arrays.cu", "i < op.count", "arrays.cu", "copy"),
    bound("compress.cu", "j < TILE_QUADS", "compress.cu", "project"),
    bound("compress.cu", "(k < op.rank", "compress.cu", "project", now="(true"),
    bound("compress.cu", "pair + i < op.rows", "compress.cu", "project"),
    bound("compress.cu", "row < TILE_LENGTH", "compress.cu", "backproject"),
    bound("compress.cu", "k < out.rank", "compress.cu", "backproject"),
    bound("compress.cu", "i >= partials.length", "compress.cu", "project", now="false"),
    bound("codec.cu", "values.length - first < PIECE", "codec.cu", "codecs", now="false"),
]


def mutate(mutant, folder):
    copy = shutil.copytree(KERNELS, folder / "kernels" / "cuda")
    pieces = (copy / mutant.file).read_text().split(mutant.old)
    cut = mutant.occurrence + 1
    assert cut < len(pieces), f"{mutant} is not in the source"
    text = mutant.old.join(pieces[:cut]) + mutant.new + mutant.old.join(pieces[cut:])
    (copy / mutant.file).write_text(text)
    return copy / mutant.unit


def run_mutant(cluster, mutant, folder):
    """Returns gpu_check, run to its end under the sanitizer that suits the mutation."""
    sanitizer = "thread" if mutant.old == BARRIER else "address,undefined"
    flags = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    commands = commands_of("tw_emulated_cuda")
    words, _ = commands.pop(mutant.unit)
    source, output = mutate(mutant, folder), folder / "mutant.o"
    built = recompile(words, source, output, f"-I{folder}", "-O1", *flags, drop=("-O", "-Werror"))
    assert built.returncode == 0, built.stderr

    emulated = BUILD / "emulated"
    objects = [output, *(other for _, other in commands.values())]
    libraries = [BUILD / "base" / "libtw_base.a", emulated / "libcuda.so.1"]
    plugin = folder / "libthinwire_cuda.so"
    subprocess.run([words[0], "-shared", "-o", plugin, *objects, *libraries], check=True)

    program = shutil.copy(emulated / sanitizer.split(",")[0] / "gpu_check", folder)
    check = cluster.start(program, *mutant.parts.split(), env={"TSAN_OPTIONS": "halt_on_error=1"})
    check.wait()
    return check


def assert_caught(cluster, mutant, folder):
    check = run_mutant(cluster, mutant, folder)
    assert "(emulated GPU)" in check.stdout, "the mutant did not load"
    assert check.status != 0
    if mutant.old == BARRIER:
        assert "ThreadSanitizer: data race" in check.stderr
