"""Compares what the code offers with `public_surface.txt`, the list of what users have been promised.

A line's first word is its kind, such as `flag` or `reply`. Lines may be added, but never changed or removed.
`python -m tests.compatibility.surface` adds a line for each new name.
"""

import os
import re
import sys
from pathlib import Path

import pytest

FILE = Path(__file__).with_name("public_surface.txt")

# Routes that share body fields. `body <chat> messages` promises that field on each route of `<chat>`.
# The groups are part of those promises, so a route never leaves one. The widest come first.
_CHAT = ("/v1/chat/completions", "/v1/chat/completions/render")
_VERBS = ("/microserving/prep_recv", "/microserving/remote_send", "/microserving/start_generate")
_COMPLETION = ("/v1/completions", "/v1/completions/render", *_VERBS)
ROUTE_GROUPS = {
    "<chat-and-completion>": _CHAT + _COMPLETION,
    "<completion>": _COMPLETION,
    "<chat>": _CHAT,
    "<messages>": ("/v1/messages", "/v1/messages/count_tokens"),
}

_ADDING = "EKIDEN_TEST_ADD_PROMISES"
_SIGNATURE = re.compile(r"(python \S+)\((.*)\)")


def promised_lines(kind, file=FILE):
    return {line for line in file.read_text().splitlines() if line.split()[0] == kind}


def assert_promises_kept(kind, offered_lines, file=FILE):
    """Fail if a promise of this kind is no longer offered, or if something is offered that has no line yet."""
    __tracebackhide__ = True
    offered_lines = {line for line in offered_lines if line.split()[0] == kind}
    promised = promises_in(promised_lines(kind, file))
    broken = sorted(promised - promises_in(offered_lines))
    new = _grouped({line for line in offered_lines if not promises_in([line]) <= promised})
    if os.environ.get(_ADDING) and not broken:
        lines = sorted({*file.read_text().splitlines(), *new})
        file.write_text("\n".join(lines) + "\n")
        return

    problems = []
    if broken:
        problems.append("A promise is broken. Users rely on these, so put them back in the code and keep their lines:")
        problems += [f"  {line}" for line in broken]
    if new:
        problems.append("A new name needs its line. If these are public, run `python -m tests.compatibility.surface`:")
        problems += [f"  {line}" for line in sorted(new)]
    if problems:
        pytest.fail("\n".join(problems))


def promises_in(lines):
    """The single promises that the lines make. Most lines make one; a route group or a signature makes several."""
    promises = set()
    for line in lines:
        kind, subject, *rest = line.split()
        if subject in ROUTE_GROUPS:
            promises |= {" ".join([kind, route, *rest]) for route in ROUTE_GROUPS[subject]}
        elif signature := _SIGNATURE.fullmatch(line):
            promises |= _calls_allowed_by(signature[1], re.findall(r"\w+", signature[2]))
        else:
            promises.add(line)
    return promises


def _calls_allowed_by(function, parameters):
    """A function may gain parameters after those that it has, and before `**options`."""
    named = [name for name in parameters if name != "options"]
    calls = {f"{function}({', '.join(named[:count])})" for count in range(len(named) + 1)}
    if "options" in parameters:
        calls.add(f"{function}(**options)")
    return calls


def _grouped(lines):
    """The same promises, with one line for a body field that a whole group of routes has."""
    lines = set(lines)
    fields = {line.split()[-1] for line in lines if line.startswith("body ")}
    for group in ROUTE_GROUPS:
        for field in fields:
            group_line = f"body {group} {field}"
            if (route_lines := promises_in([group_line])) <= lines:
                lines = (lines - route_lines) | {group_line}
    return lines


if __name__ == "__main__":
    os.environ[_ADDING] = "1"
    tests = [str(FILE.with_name(name)) for name in ("test_public_surface.py", "test_public_replies.py")]
    sys.exit(pytest.main(["--quiet", *tests, *sys.argv[1:]]))
