"""Records the golden answers: `python -m tests.engine.golden.record`.

Every CPU gives the same ones. A recorded answer may change only if `NUMERICS_VERSION` has been raised.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import msgspec

from ekiden_engine.fingerprint import NUMERICS_VERSION
from tests.engine.golden.cases import CASES, compute_answers

GOLDEN_FILE = Path(__file__).with_name("answers.jsonl")
HOW_TO_CHANGE = (
    "if that is intended, raise NUMERICS_VERSION in engine_core/ekiden_engine/fingerprint.py, "
    "and then run `python -m tests.engine.golden.record`"
)


class Golden(NamedTuple):
    """The contents of the golden file: a line for the version, and then one for each answer."""

    numerics_version: int
    answers: dict  # By case, and then by choice.

    @classmethod
    def read(cls, path):
        header, *lines = map(json.loads, path.read_text().splitlines())
        answers = {}
        for answer in lines:
            case, choice = answer.pop("case"), answer.pop("choice")
            answers.setdefault(case, {})[choice] = answer
        return cls(header["numerics_version"], answers)

    def write(self, path):
        lines = [{"numerics_version": self.numerics_version}]
        for case, answers in self.answers.items():
            lines += [{"case": case, "choice": choice} | answer for choice, answer in answers.items()]
        path.write_bytes(msgspec.json.Encoder().encode_lines(lines))

    def changed_answers(self, new):
        """The names of the answers that both have, but with different bits."""
        return [
            f"{case}: {choice}"
            for case, answers in self.answers.items()
            for choice, answer in answers.items()
            if new.answers.get(case, {}).get(choice, answer) != answer
        ]


def compute():
    answers = {}
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            answers[name] = compute_answers(case, Path(folder))
    return Golden(NUMERICS_VERSION, answers)


def record(path, new):
    """Write the answers, or exit if one has changed with no new version."""
    if path.exists():
        old = Golden.read(path)
        changed = old.changed_answers(new)
        if changed and new.numerics_version <= old.numerics_version:
            sys.exit(f"These answers differ from {path.name}: {', '.join(changed)}; {HOW_TO_CHANGE}")
    new.write(path)


if __name__ == "__main__":
    record(GOLDEN_FILE, compute())
