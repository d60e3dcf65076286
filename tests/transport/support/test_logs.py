"""Logging is set up for a whole process, so each case here runs in one of its own."""

import json
import subprocess
import sys

import pytest

KEY = "ekiden-key-1:" + "5a" * 32
NOISY = f"""
import logging, subprocess, sys, warnings
from ekiden._process import configure_logging, one_line_errors
from ekiden_transport.errors import StartupError
from ekiden_transport.support.logs import child_log, finish_child_log

configure_logging(*sys.argv[1:3])
logger = logging.getLogger("ekiden_engine.part")
logger.debug("detail")
logger.info("two\\nlines")
logging.getLogger("library").debug("authorization: secret")
logger.error("it broke", exc_info=KeyError("{KEY}"))
warnings.warn("deprecated")
print("a library's print", file=sys.stderr)
with child_log("child") as log:
    subprocess.run([sys.executable, "-c", "import os; os.write(2, b'native \\\\xff' + bytes([10]))"], stderr=log)
finish_child_log("child")
with one_line_errors():
    raise eval(sys.argv[3])("no folder {KEY}")
"""


def log_of(level, format, error="StartupError"):
    result = subprocess.run([sys.executable, "-c", NOISY, level, format, error], capture_output=True)
    log = result.stderr.decode(errors="replace")
    assert result.returncode == 1
    assert KEY not in log
    assert "secret" not in log
    return log.splitlines()


def test_as_json_each_line_is_one_object_whoever_wrote_it():
    records = [json.loads(line) for line in log_of("TRACE", "JSON")]
    assert [(each["level"], each["logger"], each["process"]) for each in records] == [
        ("debug", "ekiden_engine.part", ""),
        ("info", "ekiden_engine.part", ""),
        ("error", "ekiden_engine.part", ""),
        ("warning", "py.warnings", ""),
        ("warning", "stderr", ""),
        ("warning", "stderr", "child"),
        ("error", "ekiden", ""),
    ]
    assert records[1]["message"] == "two\nlines"
    assert records[2]["exception"].startswith("KeyError")
    assert records[-1]["message"] == "no folder ekiden-key-1:..."


def test_as_json_a_crash_is_one_object_at_any_level():
    *others, last = [json.loads(line) for line in log_of("critical", "json", "ValueError")]
    assert {each["logger"] for each in others} == {"stderr"}
    assert last["exception"].startswith("Traceback")


@pytest.mark.parametrize(("level", "shown"), [("Info", ["two", "it broke"]), ("WARN", ["it broke"]), ("fatal", [])])
def test_a_level_hides_what_is_below_it_but_not_the_last_error(level, shown):
    *lines, last = log_of(level, "text")
    assert [text for text in ("detail", "two", "it broke") if any(line.endswith(text) for line in lines)] == shown
    assert last == "error: no folder ekiden-key-1:..."
