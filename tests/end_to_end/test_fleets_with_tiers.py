"""What the launcher, the routers and the metrics do with KV tiers."""

import psutil
import pytest

from tests.support.live import EndlessStream, bits_of, greedy_tokens, wait_for_replacements
from tests.support.processes import launch, serve, wait_until

BODY = {"prompt": list(range(100, 900)), "seed": 1, "max_tokens": 4, "ignore_eos": True, "logprobs": 1}
MEMORY = "--threads", 1, "--kv-offloading-size", 0.02


def hits(server):
    return [server.metric("ekiden:kv_tier_hits_total", tier=tier) for tier in ("memory", "disk")]


def compute_and_write(server, tier):
    """The answer to `BODY`, once its prompt is on its way to the tier."""
    answer = bits_of(server.ok("/v1/completions", BODY))
    wait_until(lambda: server.metric("ekiden:kv_tier_written_bytes_total", tier=tier))
    return answer


def test_the_probe_of_a_fleets_links_leaves_the_folder_as_it_was(tiny_chat_folder, tmp_path):
    config = tmp_path / "ekiden.toml"
    config.write_text(f'threads = 1\nkv-cache-dir = "{tmp_path}/kv"\nkv-cache-dir-size = 0.1')
    with serve(tiny_chat_folder, "--config", config) as first:
        answer = compute_and_write(first, "disk")
    with serve(tiny_chat_folder, "--config", config, "--prefill", 1, "--decode", 1) as second:
        assert bits_of(second.ok("/v1/completions", BODY)) == answer
        in_memory, on_disk = hits(second)
        assert in_memory == 0 < on_disk <= second.metric("ekiden:kv_tier_queries_total")
        assert "KV link from engine 0 to 1: shm" in second.log


@pytest.mark.slow
def test_a_failover_reads_the_memory_tier_and_needs_no_handoff(tiny_chat_folder):
    with serve(tiny_chat_folder, *MEMORY, "--prefill", 1, "--decode", 2) as server:
        stream = EndlessStream(server)
        stream.read_until(lambda chunk: len(stream.chunks) >= 300)
        psutil.Process(server.engines("pid")[1]).kill()
        wait_until(lambda: server.engines("generation_tokens")[2])
        stream.abort()
        assert server.engines("handoffs")[2] == 0
        assert server.engines("kv_tier_hits")[2]["memory"] >= 256
        assert stream.tokens == greedy_tokens(server, len(stream.tokens))


@pytest.mark.slow
@pytest.mark.parametrize("command", ["serve", "ray", "router"])
def test_the_memory_tier_outlives_the_only_engine(tiny_chat_folder, command):
    if command == "router":
        flags = "--router-port", 0, "--router-mode", "round-robin", "--endpoint-ports", 0, "--enable-prefix-cache"
        running = launch("router", tiny_chat_folder, *MEMORY, *flags)
    else:
        running = serve(tiny_chat_folder, *MEMORY, *(["--cluster", "ray"] if command == "ray" else []))
    with running as server:
        answer = compute_and_write(server, "memory")
        killed = server.engines("pid")
        psutil.Process(killed[0]).kill()
        wait_for_replacements(server, killed)
        wait_until(lambda: server.call("/health")[0] == 200 and server.engines("pid")[0] not in (0, *killed))
        assert bits_of(server.ok("/v1/completions", BODY)) == answer
        assert hits(server)[0] > 0
