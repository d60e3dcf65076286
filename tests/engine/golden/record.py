"""Records the golden answers: `python -m tests.engine.golden.record`.

Any x86 host records both AVX2 and AVX-512. A recorded answer may change only if `NUMERICS_VERSION` has been raised.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import msgspec

from ekiden_engine.backends.cpu.target import INSTRUCTION_SET
from ekiden_engine.fingerprint import NUMERICS_VERSION
from tests.engine.golden.cases import CASES, compute_answers

FOLDER = Path(__file__).parent
X86_SETS = ("avx2", "avx512")
RECORDABLE_SETS = X86_SETS if INSTRUCTION_SET in X86_SETS else (INSTRUCTION_SET,)
HOW_TO_CHANGE = (
    "if that is intended, raise NUMERICS_VERSION in engine_core/ekiden_engine/fingerprint.py, "
    "and then run `python -m tests.engine.golden.record`"
)
# Every x86 host can run AVX2's instructions. With `wide_vectors`, they give AVX-512's bits.
_AVX2_TARGET = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}


class Golden(NamedTuple):
    """The contents of one golden file: a line for the version, and then one for each answer."""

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


def golden_file(instruction_set):
    return FOLDER / f"{instruction_set}.jsonl"


def compute_here():
    answers = {}
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            answers[name] = compute_answers(case, Path(folder))
    return Golden(NUMERICS_VERSION, answers)


def compute(instruction_set):
    """Today's answers. The kernels' shapes are fixed at import, so the other instruction set needs its own process."""
    if instruction_set == INSTRUCTION_SET:
        return compute_here()
    program = [
        "import tests.support.wide_vectors" if instruction_set == "avx512" else "",
        "import pathlib, sys",
        "from tests.engine.golden import record",
        f"assert record.INSTRUCTION_SET == {instruction_set!r}",
        "record.compute_here().write(pathlib.Path(sys.argv[1]))",
    ]
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, "-c", "\n".join(program), file.name]
        subprocess.run(command, cwd=FOLDER.parents[2], env=os.environ | _AVX2_TARGET, check=True)
        return Golden.read(Path(file.name))


def record(goldens):
    """Write each to its path, or write none and exit if an answer has changed with no new version."""
    for path, new in goldens.items():
        if not path.exists():
            continue
        old = Golden.read(path)
        changed = old.changed_answers(new)
        if changed and new.numerics_version <= old.numerics_version:
            sys.exit(f"These answers differ from {path.name}: {', '.join(changed)}; {HOW_TO_CHANGE}")
    for path, new in goldens.items():
        new.write(path)


if __name__ == "__main__":
    record({golden_file(each): compute(each) for each in RECORDABLE_SETS})
