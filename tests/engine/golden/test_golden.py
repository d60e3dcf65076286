"""Answers have the bits that were recorded for this instruction set."""

import pytest

from tests.engine.golden.cases import CASES, compute_answers
from tests.engine.golden.record import GOLDEN_FILE, read_golden

pytestmark = pytest.mark.skipif(not GOLDEN_FILE.exists(), reason=f"{GOLDEN_FILE.name} has not been recorded")


@pytest.mark.parametrize("name", CASES)
def test_the_answers_are_those_that_were_recorded(name, tmp_path):
    assert compute_answers(CASES[name], tmp_path) == read_golden()[name]
