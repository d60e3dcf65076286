import pstats
import re
from collections import Counter

import msgspec
import pytest
import schemathesis
import zmq
from hypothesis import Phase, given, settings

from tests.support.bodies import COMPLETIONS, completion
from tests.support.processes import wait_until

HISTOGRAMS = [f"request_{phase}_time_seconds" for phase in ("queue", "prefill", "decode", "inference")]


@pytest.fixture
def fleet(debug_fleet):
    assert debug_fleet.ok("/debug/reset_engine", {"model": None}) is None
    return debug_fleet


def test_each_phase_of_a_request_is_counted_and_a_reset_clears_the_counts(fleet):
    usage = fleet.ok(COMPLETIONS, completion(40, n=2))["usage"]
    for name in HISTOGRAMS:  # Each engine times its own part.
        assert [fleet.metric(f"vllm:{name}_count", engine=id) for id in "01"] == [1, 1]
    assert fleet.metric("vllm:request_max_num_generation_tokens_count") == 1
    assert fleet.metric("vllm:iteration_tokens_total_sum") == 40 + 2 * 11
    metrics = fleet.ok("/debug/dump_engine_metrics", {})["metrics"]
    assert [metrics[f"{name}_tokens_sum"] for name in ("prompt", "completion", "prefill", "decode")] == [40, 24, 40, 22]
    assert (metrics["last_finished_request"], list(metrics["decode_time_by_batch_size"])) == (usage["extra"], ["2"])
    asked = fleet.ok(COMPLETIONS, {"prompt": "", "debug_config": {"special_request": "query_engine_metrics"}})
    assert (asked["choices"], asked["usage"]["extra"]) == ([], metrics)


def test_a_trace_shows_one_request_on_the_frontend_and_both_engines(fleet):
    fleet.ok(COMPLETIONS, completion(5))
    id = fleet.ok(COMPLETIONS, completion(1, prompt="word " * 50, request_id="a#1"))["id"]
    events = [event for event in fleet.ok("/debug/dump_event_trace", {}) if event["tid"] == id]
    assert events == fleet.ok("/debug/dump_event_trace", {"request_id": id})
    phases = Counter(event["ph"] for event in events)
    assert phases["B"] == phases["E"]
    prefill, decode = fleet.engines("pid")
    order = [(event["pid"], event["name"]) for event in events if event["ph"] == "B"]
    story = [(fleet.process.pid, "tokenization (0)"), (prefill, "prefill (0)"), (decode, "kv_receive (0)")]
    story.append((decode, "decode (10)"))
    assert (fleet.process.pid, "detokenization (0)") in order
    assert [step for step in order if step in story] == story


def test_every_engine_is_profiled(fleet):
    fleet.ok("/debug/cuda_profiler_start", b"")
    fleet.ok(COMPLETIONS, completion(20))
    fleet.ok("/debug/cuda_profiler_stop", b"")
    paths = re.findall(r"Wrote a profile to (.*)", fleet.log)
    assert len(paths) == 2
    assert all("forward" in pstats.Stats(path).get_stats_profile().func_profiles for path in paths)


def cached_tokens(fleet, body):
    return fleet.ok(COMPLETIONS, body, {"x-data-parallel-rank": "1"})["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_pinned_prompt_outlasts_eviction_until_a_request_needs_its_room(fleet):
    pinned = completion(100, debug_config={"pinned_system_prompt": True})
    fleet.ok(COMPLETIONS, pinned)
    assert fleet.call(COMPLETIONS, pinned | completion(1000))[0] == 400
    for _ in range(3):
        cached_tokens(fleet, completion(900))
    fleet.wait_until_idle()
    assert (cached_tokens(fleet, pinned), fleet.engines("pinned_blocks")[1]) == (96, 6)
    fleet.ok(COMPLETIONS, completion(2030))
    assert fleet.engines("pinned_blocks") == [0, 0]


def test_a_subscriber_rebuilds_an_engines_cache_from_its_events(fleet):
    blocks = {}  # For each hash, its whole prefix.

    def apply(payload):
        _, events, rank = msgspec.msgpack.decode(payload)
        assert rank == 1
        for event in events:
            if event["type"] == "BlockStored":
                (key,), parent = event["block_hashes"], event["parent_block_hash"]
                blocks[key] = (blocks[parent] if parent else []) + event["token_ids"]
            for key in list(blocks) if event["type"] == "AllBlocksCleared" else ():
                del blocks[key]
            for key in event["block_hashes"] if event["type"] == "BlockRemoved" else ():
                del blocks[key]

    def replay():
        dealer.send_multipart([b"", bytes(8)])
        return [frames[1:] for frames in iter(dealer.recv_multipart, [b"", b"", b"\xff" * 8, b""])]

    with zmq.Context() as context, context.socket(zmq.SUB) as subscriber, context.socket(zmq.DEALER) as dealer:
        subscriber.rcvtimeo = dealer.rcvtimeo = 60000
        subscriber.subscribe(b"kv@")
        subscriber.connect(f"ipc://{fleet.events_folder}/events_dp1")
        dealer.connect(f"ipc://{fleet.events_folder}/replay_dp1")
        wait_until(lambda: fleet.ok("/reset_prefix_cache", b"") == {"success": True} and subscriber.poll(100))
        bodies = [completion(700, max_tokens=1) for _ in range(4)]
        for body in bodies:
            fleet.ok(COMPLETIONS, body)
        everything = replay()
        assert [int.from_bytes(frames[1]) for frames in everything] == list(range(len(everything)))
        while (frames := subscriber.recv_multipart()) != everything[-1]:
            apply(frames[2])
        apply(frames[2])

    def known_tokens(prompt):
        return max((len(prefix) for prefix in blocks.values() if prompt[: len(prefix)] == prefix), default=0)

    known = [known_tokens(body["prompt"]) for body in bodies]
    assert (known[0], known[3], sum(known)) == (0, 688, 16 * len(blocks))
    assert 0 < cached_tokens(fleet, bodies[1]) == known[1] < 688


def test_the_cache_is_not_reset_under_a_request_unless_forced(fleet):
    body = completion(40)
    fleet.ok(COMPLETIONS, body)
    fleet.ok("/microserving/prep_recv", completion(40, user="open", end=-1))
    assert fleet.ok("/reset_prefix_cache", b"") == {"success": False}
    assert cached_tokens(fleet, body) == 32
    assert fleet.ok("/reset_prefix_cache?reset_running_requests=true", b"") == {"success": True}
    assert cached_tokens(fleet, body) == 0


def test_schemathesis_finds_no_500_and_no_hang(fleet):
    schema = schemathesis.openapi.from_url(f"{fleet.address}/openapi.json")
    schema.validate()
    operations = [each.ok() for each in schema.get_all_operations() if not each.ok().path.startswith("/admin")]
    statuses = Counter()
    for operation in operations:

        @settings(max_examples=4, phases=[Phase.generate])
        @given(operation.as_strategy())
        def call(case):
            for body in (
                (case.body, case.body | {"model": None, "max_tokens": 2})
                if isinstance(case.body, dict)
                else [case.body]
            ):
                case.body = body
                response = case.call(timeout=60)
                assert response.status_code < 500
                assert "InternalServerError" not in response.text
                statuses[response.status_code] += 1

        call()
    assert statuses[200] > len(operations) < statuses[400]
    assert "Traceback" not in fleet.log
