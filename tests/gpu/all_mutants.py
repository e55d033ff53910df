"""Every mutant. pytest runs this file only when it is named, as `make gpu-mutants` does."""

import pytest
from mutants import BARRIERS, BOUNDS, assert_caught


@pytest.mark.parametrize("mutant", BARRIERS + BOUNDS, ids=str)
def test_the_mutant_is_caught(cluster, tmp_path, mutant):
    assert_caught(cluster, mutant, tmp_path)
