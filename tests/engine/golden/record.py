"""Records the golden answers for this CPU's instruction set: `python -m tests.engine.golden.record`."""

import json
import tempfile
from pathlib import Path

import msgspec

from ekiden_engine.backends.cpu.target import INSTRUCTION_SET
from tests.engine.golden.cases import CASES, compute_answers

GOLDEN_FILE = Path(__file__).with_name(f"{INSTRUCTION_SET}.jsonl")


def read_golden():
    golden = {}
    for line in GOLDEN_FILE.read_text().splitlines():
        answer = json.loads(line)
        golden.setdefault(answer.pop("case"), {})[answer.pop("choice")] = answer
    return golden


def main():
    lines = []
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            answers = compute_answers(case, Path(folder))
        lines += [{"case": name, "choice": choice} | answer for choice, answer in answers.items()]
    GOLDEN_FILE.write_bytes(msgspec.json.Encoder().encode_lines(lines))


if __name__ == "__main__":
    main()
