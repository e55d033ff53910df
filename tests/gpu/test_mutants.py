"""A sample of the mutants, and their controls; `make gpu-mutants` runs them all."""

import pytest
from compiling import KERNELS
from mutants import BARRIER, BARRIERS, BOUNDS, assert_caught, run_mutant

SAMPLE = [BARRIERS[-2], BOUNDS[0]]


@pytest.mark.parametrize("mutant", SAMPLE, ids=str)
def test_a_mutant_fails_where_its_original_passes(cluster, tmp_path, mutant):
    assert_caught(cluster, mutant, tmp_path / "mutant")
    original = run_mutant(cluster, mutant._replace(new=mutant.old), tmp_path / "original")
    assert original.status == 0


def test_the_lists_match_the_source():
    assert sum(file.read_text().count(BARRIER) for file in KERNELS.iterdir()) == len(BARRIERS)
    for mutant in BOUNDS:
        assert mutant.old in (KERNELS / mutant.file).read_text()
