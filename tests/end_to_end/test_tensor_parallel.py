"""Real ranks, on Gloo."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.bodies import COMPLETIONS, completion, essence
from tests.support.models import PROSE, SMOLLM, copy_tokenizer, save_random_model
from tests.support.processes import failure_of, is_gone, serve, wait_until

MIXED = "--allow-mixed-tensor-parallel"


def assert_scores_like(one, group, prompt):
    body = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 0}
    ours, theirs = (each.ok(COMPLETIONS, body)["choices"][0]["logprobs"]["token_logprobs"][1:] for each in (group, one))
    errors = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
    assert (sum(errors) / len(errors) <= 0.005, max(errors) <= 0.15) == (True, True)


def assert_same_in_any_batch(group, bodies):
    alone = [essence(group.ok(COMPLETIONS, body)) for body in bodies]
    with ThreadPoolExecutor(len(bodies)) as pool:
        assert list(pool.map(lambda body: essence(group.ok(COMPLETIONS, body | {"cache_salt": "b"})), bodies)) == alone


@pytest.fixture(scope="module")
def experts_folder(tmp_path_factory, smollm_folder):
    """It has fewer KV heads than ranks, and biases."""
    options = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 21, "mlp_only_layers": [0]}
    options |= {"vocab_size": 49152, "num_key_value_heads": 1, "attention_bias": True}
    return copy_tokenizer(smollm_folder, save_random_model(tmp_path_factory.mktemp("experts"), "Qwen3Moe", **options))


@pytest.fixture(scope="module")
def groups(experts_folder):
    flags = "--prefill", 1, "--decode", 1, "--tensor-parallel-size", 2, "--speculative", "ngram", MIXED
    with serve(experts_folder, *flags) as pair, serve(experts_folder, MIXED) as one:
        yield pair, one


@pytest.mark.slow
def test_three_ranks_of_smollm_match_one_and_hold_their_shares(server):
    with serve(SMOLLM, "--tensor-parallel-size", 3) as group:
        assert_scores_like(server, group, PROSE[:600])
        assert_same_in_any_batch(group, [completion(length, max_tokens=4) for length in (3, 20, 9)])
        # The least, since rank 0 also has the tokenizer, and any rank may have compiled a kernel.
        own = min(psutil.Process(pid).memory_info().rss for pid in group.engines("rank_pids")[0])
        assert own < psutil.Process(server.engines("pid")[0]).memory_info().rss - 100e6  # The layers are 212 MB.


@pytest.mark.slow
def test_two_groups_hand_off_rank_to_rank_with_experts_grammars_and_speculation(groups):
    pair, one = groups
    assert_scores_like(one, pair, PROSE[:900])
    bodies = [completion(50, n=3), completion(300, guided_regex="(ab){20}"), completion(17, allowed_token_ids=[5, 6])]
    assert_same_in_any_batch(pair, bodies)
    for body in bodies:
        local = pair.ok(COMPLETIONS, body | {"cache_salt": "local"}, {"x-data-parallel-rank": "1"})
        assert essence(local) == essence(pair.ok(COMPLETIONS, body))
    assert (list(pair.engines("handoff_bytes")[1]), pair.total("handoff_fallbacks")) == (["shm-x2"], 0)
    assert pair.total("accepted_tokens") > 0


@pytest.mark.slow
def test_groups_with_a_cluster_key_hand_off_rank_to_rank_over_tcp(groups, experts_folder, tmp_path):
    (key := tmp_path / "key").write_text(f"ekiden-key-1:{'a' * 64}\n")
    flags = "--prefill", 1, "--decode", 1, "--tensor-parallel-size", 2, "--kv-link", "tcp"
    with serve(experts_folder, *flags, "--cluster-key", key, "--kv-host", "127.0.0.1") as pair:
        body = completion(300)
        assert essence(pair.ok(COMPLETIONS, body)) == essence(groups[0].ok(COMPLETIONS, body))
        assert (list(pair.engines("handoff_bytes")[1]), pair.total("handoff_fallbacks")) == (["tcp-x2"], 0)


def test_groups_of_different_sizes_reshard(groups):
    for sender, receiver in (groups, groups[::-1]):
        body = completion(100, max_tokens=1, temperature=0)
        exported = sender.ok(COMPLETIONS, body | {"kv_transfer_params": {"do_remote_decode": True}})
        with receiver.counting("handoff_tokens") as growth:
            reply = receiver.ok(COMPLETIONS, body | {"kv_transfer_params": exported["kv_transfer_params"]})
        ours, theirs = (each["choices"][0]["logprobs"]["token_logprobs"] for each in (reply, exported))
        assert (ours, sum(growth["handoff_tokens"])) == (pytest.approx(theirs, abs=0.005), 99)


def test_a_group_is_replaced_whole_when_a_rank_dies(groups):
    pair, body = groups[0], completion(20, max_tokens=150)
    ranks = [psutil.Process(pid) for pid in pair.engines("rank_pids")[1]]
    with contextlib.closing(pair.send(COMPLETIONS, body)) as connection:
        wait_until(lambda: pair.engines("running")[1])
        ranks[1].kill()
        assert essence(json.load(connection.getresponse())) == essence(pair.ok(COMPLETIONS, body))
    wait_until(lambda: all(map(is_gone, ranks)) and pair.engines("restarts") == [0, 1])


def test_every_rank_unmaps_the_pool_of_a_dead_sender(groups):
    def count_pools():
        return [Path(f"/proc/{pid}/maps").read_text().count("memfd:") for pid in pair.engines("rank_pids")[1]]

    (pair := groups[0]).ok(COMPLETIONS, completion(200, cache_salt="mapped"))
    before = count_pools()
    psutil.Process(pair.engines("pid")[0]).kill()
    wait_until(lambda: all(now < then for now, then in zip(count_pools(), before, strict=True)))


def test_a_rank_ends_if_rank_0_dies_while_it_is_still_importing(tiny_folder):
    program = f"""
import os
from ekiden_engine.config import EngineConfig
from ekiden_engine.group.leader import Group
print(Group(EngineConfig(model="m", device="cpu", tensor_parallel_size=2), {str(tiny_folder)!r}).pids[1], flush=True)
os._exit(0)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as leader:
        pid = int(leader.stdout.readline())
    with contextlib.suppress(psutil.NoSuchProcess):
        rank = psutil.Process(pid)
        wait_until(lambda: is_gone(rank))


def test_a_size_that_cannot_work_is_refused_with_those_that_can():
    assert "use 1, 3, 9" in failure_of("serve", SMOLLM, "--port", 0, "--tensor-parallel-size", 2)
