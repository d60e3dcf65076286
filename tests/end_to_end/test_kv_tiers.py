"""KV tiers under real servers, whose engines and launchers are killed, and whose files are damaged."""

import concurrent.futures
import contextlib
import json
import os
import random

import psutil
import pytest

from ekiden_engine.tiers.memory import SHARED_MEMORY
from gpu_checks.shapes import llama
from tests.end_to_end.test_failover import busiest, midstream
from tests.support.bodies import COMPLETIONS, completion, essence, joined_choices
from tests.support.driver import with_simulated_gpus
from tests.support.families import save_family
from tests.support.gpu import only_without_gpu
from tests.support.models import copy_tokenizer
from tests.support.processes import is_gone, serve, wait_until
from tests.support.tiers import damage, kv_files

TIER_HITS, WRITTEN = "ekiden:kv_tier_hits_total", "ekiden:kv_tier_written_bytes_total"


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def memory_folder_of(server):
    """The one that its launcher holds."""
    descriptors = f"/proc/{server.process.pid}/fd"
    paths = {os.path.realpath(f"{descriptors}/{name}") for name in os.listdir(descriptors)}  # noqa: PTH208
    (folder,) = (each for each in SHARED_MEMORY.glob("ekiden-memory-*") if str(each) in paths)
    return folder


def kill_midstream(server, body, is_written):
    """The stream's choices, and how many tokens the surviving engine computed for it."""
    with midstream(server, COMPLETIONS, body) as choices:
        wait_until(is_written)
        victim = busiest(server)
        before = server.engines("prefill_tokens")[1 - victim["id"]]
        psutil.Process(victim["pid"]).kill()
    assert server.engines("failovers")[victim["id"]] == 1
    return choices, server.engines("prefill_tokens")[1 - victim["id"]] - before


def test_a_failover_reads_from_memory_and_a_restart_from_disk(tiny_chat_folder, single, tmp_path):
    body = completion(1000, max_tokens=600)
    again = body | {"max_tokens": 8}
    with serve(tiny_chat_folder, "--engines", 2, "--kv-offloading-size", 0.05, "--kv-cache-dir", tmp_path) as server:
        server.ok("/health")
        memory = memory_folder_of(server)
        choices, num_computed = kill_midstream(server, body, lambda: len(kv_files(memory, "main")) >= 63)
        assert choices == joined_choices(single.events(COMPLETIONS, body))
        assert server.metric(TIER_HITS, tier="memory") >= 63 * 16
        assert num_computed < 1000  # A tiny model runs far ahead of a writer on a busy host.
        wait_until(lambda: len(kv_files(tmp_path, "main")) == 1599 // 16)
        assert "Traceback" not in server.log
        children = server.children
        server.process.kill()
        wait_until(lambda: all(map(is_gone, children)) and not memory.exists())

    with serve(tiny_chat_folder, "--threads", 1, "--kv-cache-dir", tmp_path) as server:
        reply = server.ok(COMPLETIONS, again)
        assert essence(reply) == essence(single.ok(COMPLETIONS, again))
        assert cached_tokens(reply) == server.metric(TIER_HITS, tier="disk") == 992
        server.ok("/reset_prefix_cache", b"")
        assert cached_tokens(server.ok(COMPLETIONS, again)) == 0
        wait_until(lambda: len(kv_files(tmp_path, "main")) == 62)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3.5", "gemma4", "smollm3"])
def test_two_servers_share_a_small_folder_while_writers_die_and_files_rot(smollm_folder, tmp_path, family):
    model = copy_tokenizer(smollm_folder, save_family(family, tmp_path / "model", vocab_size=49152))
    rng, folder, size_gib = random.Random(0), tmp_path / "kv", 0.001
    flags = "--threads", 1, "--kv-tokens", 1024, "--kv-cache-dir", folder, "--kv-cache-dir-size", size_gib
    bodies = [completion(rng.randrange(100, 400), max_tokens=30) for _ in range(8)]
    with (
        serve(model, *flags) as first,
        serve(model, *flags) as second,
        concurrent.futures.ThreadPoolExecutor(2) as pool,
    ):
        # A salt keeps these apart from all that follows, so they are cold.
        expected = [essence(first.ok(COMPLETIONS, body | {"cache_salt": "cold"})) for body in bodies]

        def ask_both(index):
            for server in rng.sample([first, second], 2):
                wait_until(lambda server=server: server.call("/health")[0] == 200)
                status, reply = server.call(COMPLETIONS, bodies[index])
                assert status == 503 or essence(reply) == expected[index]

        for _ in range(5):
            for index in range(len(bodies)):
                ask_both(index)
            assert first.metric(TIER_HITS) + second.metric(TIER_HITS) > 0
            for path in kv_files(folder)[::5]:
                with contextlib.suppress(FileNotFoundError):
                    damage(path, rng)
            victim = rng.choice([first, second])
            pid, written = victim.engines("pid")[0], victim.metric(WRITTEN)
            asking = pool.map(ask_both, range(len(bodies)))
            wait_until(lambda victim=victim, written=written: victim.metric(WRITTEN) > written)
            psutil.Process(pid).kill()
            list(asking)
            wait_until(
                lambda victim=victim, pid=pid: victim.engines("pid") != [pid] and victim.call("/health")[0] == 200
            )
        assert "Traceback" not in first.log + second.log
    assert sum(each.stat().st_size for each in kv_files(folder)) <= size_gib * 2**30


@pytest.mark.slow
@pytest.mark.parametrize("family", ["smollm3", "qwen3.5-moe", "gpt-oss-mxfp4", "deepseek-v3"])
def test_groups_of_ranks_fail_over_through_a_tier(smollm_folder, tmp_path, family):
    model = copy_tokenizer(smollm_folder, save_family(family, tmp_path / "model", vocab_size=49152))
    body = completion(300, max_tokens=400)
    with serve(model, "--engines", 2, "--tensor-parallel-size", 2, "--kv-cache-dir", tmp_path / "kv") as server:
        choices, num_computed = kill_midstream(server, body, lambda: len(kv_files(tmp_path / "kv", "main")) >= 26)
        assert choices == joined_choices(server.events(COMPLETIONS, body | {"cache_salt": "cold"}))
        assert (num_computed <= 100, server.metric(TIER_HITS) >= 384) == (True, True)
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_restart_of_a_prefill_and_a_decode_engine_finds_the_folder_as_it_was(tiny_chat_folder, single, tmp_path):
    body = completion(500)
    for expected_hits in (0, 496):
        with serve(tiny_chat_folder, "--prefill", 1, "--decode", 1, "--kv-cache-dir", tmp_path) as server:
            assert essence(server.ok(COMPLETIONS, body)) == essence(single.ok(COMPLETIONS, body))
            assert (server.metric(TIER_HITS), server.total("handoffs")) == (expected_hits, 1)
            wait_until(lambda: len(kv_files(tmp_path, "main")) >= 31)


@pytest.mark.slow
@only_without_gpu
def test_a_simulated_gpus_replacement_reads_what_it_wrote(tmp_path, fake_driver):
    (tmp_path / "config.json").write_text(json.dumps(llama(64, 96, 1, 2, 2, vocab=64)))
    flags = "--load-format", "dummy", "--max-num-seqs", 1, "--max-model-len", 48, "--max-num-batched-tokens", 48
    body = {"token_ids": list(range(35)), "sampling_params": {"max_tokens": 2, "seed": 1, "logprobs": 1}}
    env = with_simulated_gpus(fake_driver, CHECKS="multiply")
    with serve(tmp_path, *flags, "--kv-tokens", 96, "--kv-offloading-size", 0.01, env=env) as server:
        expected = server.ok("/inference/v1/generate", body)["choices"]
        wait_until(lambda: len(kv_files(memory_folder_of(server), "main")) == 2)
        assert server.engines("config")[0]["backend"].startswith("cuda")
        psutil.Process(server.engines("pid")[0]).kill()
        wait_until(lambda: server.total("restarts") and server.engines("state") == ["ready"])
        assert server.ok("/inference/v1/generate", body)["choices"] == expected
        assert server.metric(TIER_HITS, tier="memory") == 32
