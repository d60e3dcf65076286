"""The pages of the manual, and the examples in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def examples(page, language):
    return [text for kind, text in CODE_BLOCK.findall((ROOT / page).read_text()) if kind == language]


def commands(page, program):
    """The arguments of each of the page's shell commands that runs this program."""
    lines = "".join(examples(page, "sh")).replace("\\\n", " ").splitlines()
    return [words[1:] for line in lines if (words := shlex.split(line, comments=True))[:1] == [program]]
