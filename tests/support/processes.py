"""Real `ekiden` processes, and plain HTTP calls to them."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from urllib.parse import urlsplit

import psutil
from prometheus_client.parser import text_string_to_metric_families

EKIDEN = [sys.executable, "-m", "ekiden"]
_NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}  # These tests start more engines than a host has GPUs.


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def failure_of(*arguments, env=os.environ):
    """The one line that a command prints when it cannot start."""
    result = subprocess.run(
        [*EKIDEN, *map(str, arguments)], capture_output=True, text=True, timeout=120, env=env | _NO_GPU
    )
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr
    *_, line = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line


class Running:
    def __init__(self, process, log):
        self.process = process
        self._log = log
        self._address = None

    @property
    def address(self):
        """Waits for the process to be ready, so that several can start at once."""
        if self._address is None:
            line = self.process.stdout.readline()
            assert line.startswith("Serving "), self.log
            self._address = line.split()[-1]
        return self._address

    @property
    def log(self):
        with open(self._log.name) as file:  # noqa: PTH123
            return file.read()

    @property
    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def send(self, path, body=None, headers=None, method=None):
        """Return the connection without waiting for the reply. With no body, this is a GET."""
        connection = http.client.HTTPConnection(urlsplit(self.address).netloc, timeout=120)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(
            method or ("GET" if body is None else "POST"),
            path,
            data,
            {"content-type": "application/json"} | (headers or {}),
        )
        return connection

    def call(self, path, body=None, headers=None, method=None):
        """The status and the parsed body."""
        with contextlib.closing(self.send(path, body, headers, method)) as connection:
            response = connection.getresponse()
            data = response.read()
        return response.status, json.loads(data) if "json" in response.getheader("content-type", "") else data.decode()

    def ok(self, path, body=None, headers=None):
        status, reply = self.call(path, body, headers)
        assert status == 200, reply
        return reply

    def events(self, path, body):
        """The chunks of a stream, which must hold nothing but data events and keep-alives, and end with [DONE]."""
        text = self.ok(path, body | {"stream": True}).lstrip("\n")
        *events, last, rest = re.split("\n\n+", text)
        assert (last, rest) == ("data: [DONE]", "")
        assert all(event.startswith("data: {") and "\n" not in event for event in events)
        return [json.loads(event[6:]) for event in events]

    def metric(self, name, **labels):
        """The sum over the series with these labels."""
        families = text_string_to_metric_families(self.ok("/metrics"))
        samples = [each for family in families for each in family.samples if each.name == name]
        assert samples, name
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def wait_until_idle(self):
        """Sooner than any lease would expire by default."""
        wait_until(lambda: not any(self.total(name) for name in ("running", "waiting", "held_blocks", "leases")), 25)

    def engines(self, field):
        return [engine[field] for engine in self.ok("/admin/engines")["engines"]]

    def total(self, field):
        return sum(self.engines(field))

    @contextlib.contextmanager
    def counting(self, *fields):
        """Yields a dict that is then filled with each counter's growth, by engine."""
        before, growth = {field: self.engines(field) for field in fields}, {}
        yield growth
        for field in fields:
            growth[field] = [now - then for now, then in zip(self.engines(field), before[field], strict=True)]


@contextlib.contextmanager
def launch(*arguments, command=EKIDEN, **options):
    options["env"] = options.get("env", os.environ) | _NO_GPU
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            [*command, *map(str, arguments)], stdout=subprocess.PIPE, stderr=log, text=True, **options
        ) as process,
    ):
        try:
            yield Running(process, log)
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(30)
            finally:
                process.kill()


def serve(model, *flags, **options):
    return launch("serve", model, "--port", 0, *flags, **options)


@contextlib.contextmanager
def frozen(pid):
    psutil.Process(pid).suspend()
    try:
        yield
    finally:
        psutil.Process(pid).resume()
