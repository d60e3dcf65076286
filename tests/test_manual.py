"""The manual's links lead somewhere, and its commands use flags that exist."""

import re
from pathlib import Path

import pytest
import typer

from ekiden._cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
# `make serve` passes its ARGS to `ekiden serve`.
COMMAND = re.compile(r"(?:\bekiden|\bmake(?= serve)) +([a-z][\w-]*)([^\n#|;&]*)")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose_of(page):
    return CODE_BLOCK.sub("", page.read_text())


def links_of(page):
    """The relative ones, each as its file and its anchor."""
    targets = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page)))
    parts = (target.partition("#") for target in targets)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands_of(page):
    """Those in code blocks, each as its name and its flags."""
    code = "\n".join(text for _, text in CODE_BLOCK.findall(page.read_text())).replace("\\\n", " ")
    code = code.replace("from ekiden import", "")
    return [(name, set(re.findall(r"(?<![\w-])--[\w-]+", rest))) for name, rest in COMMAND.findall(code)]


@pytest.fixture(scope="module")
def flags_by_command():
    return {
        name: {"--help", *(flag for param in command.params for flag in (*param.opts, *param.secondary_opts))}
        for name, command in typer.main.get_command(app).commands.items()
    }


@each_page
def test_every_relative_link_resolves(page):
    for target, anchor in links_of(page):
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{target.name} has no heading #{anchor}"


@each_page
def test_every_command_and_flag_exists(page, flags_by_command):
    for name, flags in commands_of(page):
        assert name in flags_by_command
        assert not flags - flags_by_command[name], f"ekiden {name} lacks these flags"


def test_commands_are_found_in_the_pages():
    assert ("serve", {"--prefill", "--decode"}) in commands_of(ROOT / "README.md")
    assert {"serve", "engine", "router", "bench"} <= {name for page in PAGES for name, _ in commands_of(page)}


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links_of(PAGES[0])}
