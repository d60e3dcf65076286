"""Answers have the bits that were recorded, on any CPU, under the declared version of the numerics."""

import pytest

from ekiden_engine.fingerprint import NUMERICS_VERSION
from tests.engine.golden.cases import CASES, compute_answers
from tests.engine.golden.record import GOLDEN_FILE, HOW_TO_CHANGE, Golden, record
from tests.support.engines import make_engine

RECORD = "run `python -m tests.engine.golden.record`"
CHANGED = f"the bits of an answer have changed; {HOW_TO_CHANGE}"


@pytest.mark.parametrize("name", CASES)
def test_the_answers_are_those_that_were_recorded(name, tmp_path):
    recorded = Golden.read(GOLDEN_FILE).answers
    assert name in recorded, f"this case is new; {RECORD}"
    assert compute_answers(CASES[name], tmp_path) == recorded[name], CHANGED


def test_they_were_recorded_under_the_declared_version():
    assert Golden.read(GOLDEN_FILE).numerics_version == NUMERICS_VERSION, f"NUMERICS_VERSION has changed; {RECORD}"


def test_the_fingerprint_carries_the_declared_version_and_no_hash_of_the_source(tiny_folder):
    assert make_engine(tiny_folder).info.fingerprint["kernel_version"] == str(NUMERICS_VERSION)


def test_a_changed_answer_is_recorded_only_under_a_higher_version(tmp_path):
    path = tmp_path / "golden.jsonl"
    first = {"old": {"greedy/0": {"tokens": [1]}}}
    extended = first | {"new": {"greedy/0": {"tokens": [2]}}}
    changed = extended | {"old": {"greedy/0": {"tokens": [3]}}}
    for answers in (first, extended):
        record(path, Golden(2, answers))
    for version in (1, 2):
        with pytest.raises(SystemExit, match="old: greedy/0; if that is intended, raise NUMERICS_VERSION"):
            record(path, Golden(version, changed))
    assert Golden.read(path) == Golden(2, extended)
    record(path, Golden(3, changed))
    assert Golden.read(path) == Golden(3, changed)
