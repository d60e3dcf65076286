import asyncio
import itertools
import random
import statistics
import tempfile
from dataclasses import astuple

import aiohttp
import pytest
from aiohttp import web
from pytest import approx  # noqa: PT013

from ekiden._bench.figures import summarize
from ekiden._bench.load import run_plan
from ekiden._bench.plan import Case, Plan, Server, Targets
from ekiden._bench.timing import Dialect
from ekiden._bench.workloads import Workload
from tests.support.scripted_server import ScriptedServer, VirtualLoop, event, steady, text, usage

ONE = Workload(requests=1, concurrency=1, prompt=4, output=3)


def measure(script, work=ONE, hosts="a", dialect=None, seed=0, **options):
    """The figures of each host, the rounds, and the requests that the server saw."""
    server = ScriptedServer(script if callable(script) else lambda *_: script)
    servers = [Server(host, f"http://{host}", dialect or Dialect()) for host in hosts]
    plan = Plan(servers, [Case("case", work)], seed, **options)

    async def run(path):
        await server.runner.setup()
        await web.UnixSite(server.runner, path).start()
        try:
            return [each async for each in run_plan(plan, lambda *_: None, lambda: aiohttp.UnixConnector(path, True))]
        finally:
            await server.runner.cleanup()

    with tempfile.TemporaryDirectory() as folder, asyncio.Runner(loop_factory=VirtualLoop) as runner:
        rounds = runner.run(run(f"{folder}/socket"))
    return *summarize(plan, rounds), rounds, server.requests


def test_throughput_and_latency_follow_from_the_delays():
    figures, *_ = measure(steady(11, 0.2, 0.03), Workload(requests=6, concurrency=2, prompt=4, output=11))
    assert (figures.duration_s, figures.tokens_per_s, figures.requests_per_s) == approx((1.5, 44, 4))
    assert astuple(figures.first_token_ms) == approx((200,) * 5)
    assert astuple(figures.gap_ms) + astuple(figures.per_token_ms) == approx((30,) * 10)
    assert astuple(figures.total_ms) == approx((500,) * 5)
    assert (figures.failed, figures.tokens_per_chunk, figures.prompt_tokens, figures.cached_tokens) == (0, 1, 60, 24)


def test_percentiles_are_interpolated():
    figures, *_ = measure(lambda index, _: steady(2, index / 10, index / 100), Workload(11, 11, 4, 2))
    assert astuple(figures.first_token_ms) == approx((500, 500, 900, 990, 1000))
    assert astuple(figures.gap_ms) == approx((50, 50, 90, 99, 100))


def test_merged_tokens_widen_the_gaps_but_not_the_time_per_token():
    figures, *_ = measure(steady(12, 0.2, 0.01, merged=4), Workload(1, 1, 4, 12))
    assert (figures.output_tokens, figures.tokens_per_chunk) == (12, 4)
    assert (figures.gap_ms.p50, figures.per_token_ms.p50) == approx((40, 10))


def test_an_answer_in_one_chunk_has_no_gaps():
    figures, *_ = measure(steady(3, merged=3))
    assert (figures.gap_ms, figures.per_token_ms, figures.good_requests) == (None, None, 1)


@pytest.mark.parametrize(("total_ms", "good"), [(None, 2), (500, 1)])
def test_goodput_counts_requests_that_meet_every_target(total_ms, good):
    scripts = [steady(3, 0.1, 0.01), steady(3, 0.45, 0.04), steady(3, 0.98, 0.01), steady(3, 0.1, 0.06), 503]
    figures, *_ = measure(lambda index, _: scripts[index], Workload(5, 5, 4, 3), targets=Targets(500, 50, total_ms))
    assert (figures.good_requests, figures.good_requests_per_s, figures.good_tokens_per_s) == approx(
        (good, good, 3 * good)
    )


def delta(finish=None, **fields):
    return event(choices=[{"delta": fields, "finish_reason": finish}])


FRAMINGS = {
    "a closing chunk": [1, text(), 1, text(), 1, text(), 1, text("", "length"), usage(3)],
    "an opening chunk": [text(""), 1, text(), 1, text(), 1, text("a", "length"), usage(3)],
    "tokens without text": [1, text(""), 1, text(""), 1, text("", "length"), usage(3)],
    "no usage": [1, text(), 1, text(), 1, text("a", "length")],
    "a role": [
        delta(role="assistant"),
        1,
        delta(reasoning="a"),
        1,
        delta(content="a"),
        1,
        delta("length", content="a"),
    ],
    "comments, CRLF and split events": [
        *(b": ping\n\n", text()[:9], 1, text()[9:], 1, text().replace(b"\n", b"\r\n").replace(b"data: ", b"data:")),
        *(1, text("a", "length").replace(b"[", b"\ndata: [")),
    ],
}


@pytest.mark.parametrize("name", FRAMINGS)
def test_only_chunks_with_tokens_are_timed(name):
    _, (round,), _ = measure(FRAMINGS[name])
    assert round.outcomes[0].timing.chunks_s == approx([1, 2, 3])


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (429, "HTTP 429: full"),
        ([text(), None], "connection was cut"),
        ([text(), text(), text(), b"data: [DONE]\n\n"], "cut before its finish reason"),
        ([text(), event(error={"message": "gone\x1b"})], "ended with an error: gone"),
        ([text("abc", "abort"), usage(3)], "'abort'"),
        ([text("a", "stop"), usage(1)], "--no-ignore-eos"),
        ([text("a", "length"), usage(2)], "3 tokens asked for"),
        ([text("", "length"), usage(3)], "no tokens"),
        ([b"data: [1\n\n"], "no completion chunk"),
        ([text(), 100], "timed out"),
    ],
)
def test_a_broken_stream_is_a_failure_and_adds_no_tokens(script, reason):
    figures, *_ = measure(lambda index, _: steady(3) if index else script, Workload(2, 1, 4, 3), timeout_s=4)
    (error,) = figures.errors
    assert reason in error
    assert error.isprintable()
    assert (figures.failed, figures.output_tokens, figures.good_requests) == (1, 3, 1)
    assert figures.first_token_ms.mean == approx(200)


def test_a_plain_chat_server_may_stop_early():
    dialect = Dialect("mine", "chat", ignore_eos=False)
    figures, _, (request,) = measure([1, delta(content="a"), delta("stop")], dialect=dialect)
    assert (figures.failed, figures.output_tokens) == (0, 1)
    assert (request["path"], request["model"], "ignore_eos" in request) == ("/v1/chat/completions", "mine", False)
    assert len(request["messages"][0]["content"].split()) == ONE.prompt


def test_arrivals_are_poisson():
    arrivals_s = Workload(5000, 1, 1, 1, rate=20).arrivals_s(random.Random(0))
    gaps_s = [later - earlier for earlier, later in itertools.pairwise(arrivals_s)]
    assert statistics.fmean(gaps_s) == approx(0.05)
    assert statistics.stdev(gaps_s) == approx(0.05, rel=0.05)


def test_arrivals_do_not_wait_for_answers():
    figures, (round,), _ = measure(steady(1, 10), Workload(8, 8, 4, 1, rate=100))
    assert 0 < round.outcomes[-1].start_s < 1
    assert figures.first_token_ms.max == approx(10_000)
    assert figures.duration_s == approx(round.outcomes[-1].start_s + 10)


def test_waiting_under_a_cap_counts_as_latency():
    _, (round,), _ = measure(steady(1, 10), Workload(3, 1, 4, 1, rate=100))
    assert [each.start_s + each.timing.chunks_s[0] for each in round.outcomes] == approx([10, 20, 30])
    assert round.outcomes[-1].start_s < 1


def test_servers_alternate_and_get_the_same_prompts_which_are_new_in_each_round():
    a, b, _, requests = measure(lambda index, _: steady(1, 1 + index), Workload(1, 1, 4, 1), hosts="ab", rounds=2)
    assert [each["host"] for each in requests] == list("abba")
    prompts = [each["prompt"] for each in requests]
    assert prompts[0] == prompts[1] != prompts[2] == prompts[3]
    assert a.tokens_per_s_by_round == approx([1, 1 / 4])
    assert (a.tokens_per_s, b.tokens_per_s) == approx((0.4, 0.4))


def test_the_seed_decides_the_prompts():
    work = Workload(2, 1, 4, 3, shared_prefix=5)
    first, again, other = ([each["prompt"] for each in measure(steady(3), work, seed=seed)[-1]] for seed in (1, 1, 2))
    assert first == again != other
    assert first[0][:5] == first[1][:5]
    assert first[0][5:] != first[1][5:]
