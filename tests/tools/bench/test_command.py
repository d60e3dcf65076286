import asyncio
import json
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from aiohttp import web
from typer.testing import CliRunner

from ekiden._bench.plan import plan_cases
from ekiden._bench.workloads import WORKLOADS
from ekiden._cli import app
from tests.support.scripted_server import ScriptedServer, steady

SMALL = ["--input-len", "4", "--output-len", "3", "--requests", "2"]


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


def bench_against(servers, *arguments):
    async def run():
        for server in servers:
            await server.runner.setup()
            await web.TCPSite(server.runner, "127.0.0.1", 0).start()
        try:
            urls = [f"http://127.0.0.1:{server.runner.addresses[0][1]}/v1/" for server in servers]
            return await asyncio.to_thread(bench, *urls, *arguments)
        finally:
            for server in servers:
                await server.runner.cleanup()

    return asyncio.run(run())


def test_two_servers_are_compared_in_tables_json_and_a_plot(tmp_path):
    servers = [ScriptedServer(lambda *_: steady(3, 0.02, 0.005), key) for key in ("secret", None)]
    names = ["<script>&[/b]", "plain"]
    result = bench_against(
        servers,
        *(*SMALL, "--rate", "200,100", "--rounds", 1, "--seed", 7, "--api-key", "secret", "--api-key", ""),
        *("--name", names[0], "--name", names[1], "--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg"),
    )
    assert result.exit_code == 0
    assert f"[1/4] 4 in, 3 out, 100 req/s, {names[0]}" in result.stderr
    assert result.stdout.splitlines()[0].split()[-2:] == names

    saved = (tmp_path / "out.json").read_text()
    assert "secret" not in saved + result.output
    document = json.loads(saved)
    assert (document["seed"], len(document["results"]), len(document["rounds"])) == (7, 4, 4)
    for figures in document["results"]:  # On a real clock, only the lower bounds are certain.
        assert (figures["model"], figures["output_tokens"]) == ("listed", 6)
        assert figures["first_token_ms"]["p50"] >= 19
        assert figures["total_ms"]["p50"] >= 29

    svg = ElementTree.parse(tmp_path / "out.svg")
    assert set(names) <= {each.text for each in svg.iterfind(".//{*}text")}
    assert [len(each.get("points").split()) for each in svg.iterfind(".//{*}polyline")] == [2] * 8


def test_failures_are_reported_and_set_the_exit_status(tmp_path):
    result = bench_against([ScriptedServer(lambda *_: 503)], *SMALL, "--plot", tmp_path / "out.svg")
    assert result.exit_code == 1
    assert "2 failed: HTTP 503: full" in result.stdout
    ElementTree.parse(tmp_path / "out.svg")


def test_a_wrong_key_stops_the_run_and_leaves_no_file(tmp_path):
    result = bench_against([ScriptedServer(None, "secret")], "--json", tmp_path / "out.json")
    assert result.stderr.endswith("HTTP 401: wrong key (see --api-key)\n")
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "cannot connect"),
        ("ftp://127.0.0.1", "not a server's URL"),
        ("http://127.0.0.1:port", "not a server's URL"),
        ("http://me:word@127.0.0.1", "credentials"),
        ("--workload huge", "single, batch"),
        ("--workload long --input-len 5", "either"),
        ("--rate 1,nan", "--rate"),
        ("--concurrency 1.5", "--concurrency"),
        ("--output-len 0", "--output-len"),
        ("--shared-prefix -1", "--shared-prefix"),
        ("--requests 999999999", "prompt tokens"),
        ("--rounds 0", "--rounds"),
        ("--target-total-ms -1", "--target-total-ms"),
        ("--model a --model b", "--model"),
        ("--name a --name b", "--name"),
        ("--prompts words", "--prompts"),
        ("--plot out.png", ".svg"),
        ("--json .", "cannot write"),
    ],
)
def test_bad_input_gets_one_line(arguments, words):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        result = bench(f"127.0.0.1:{unheard.getsockname()[1]}", *arguments.split())
    (line,) = result.output.splitlines()
    assert (result.exit_code, line[:7]) == (1, "error: ")
    assert words in line


def test_the_default_is_the_four_workloads_and_a_rate_lifts_their_cap():
    assert {case.name: case.work for case in plan_cases([], None, None, None, None, [], [])} == WORKLOADS
    (case,) = plan_cases(["single"], None, None, None, 50, [], ["2"])
    assert (case.work.concurrency, case.load) == (50, "2 req/s")


def test_the_workloads_import_with_the_standard_library_alone():
    command = [sys.executable, "-ES", "-c", "from tools.experiments.workloads import WORKLOADS"]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)


def test_ids_are_kept_within_a_small_vocabulary():
    server = ScriptedServer(lambda *_: steady(3, 0, 0))
    assert bench_against([server], *SMALL, "--vocab-size", 7, "--seed", 1).exit_code == 0
    assert max(each for request in server.requests for each in request["prompt"]) == 6
