"""Models with a recurrent state or with windows, in real groups of ranks that hand off, are drained and are killed."""

import psutil
import pytest

from tests.end_to_end.test_failover import busiest, midstream
from tests.end_to_end.test_tensor_parallel import assert_same_in_any_batch
from tests.support.bodies import CHAT, COMPLETIONS, chat, completion, joined_choices
from tests.support.families import save_family
from tests.support.models import copy_tokenizer
from tests.support.processes import serve, wait_until

# Groups copy from rank to rank through shared memory, and otherwise through rank 0.
SERVERS = {
    "qwen3.5-moe": ("--tensor-parallel-size", 2, "--speculative", "ngram"),
    "gemma4": ("--kv-link", "tcp"),
}
SLOW_SERVERS = {
    "nemotron-h": ("--tensor-parallel-size", 2, "--kv-link", "tcp"),
    "gpt-oss-mxfp4": ("--tensor-parallel-size", 2, "--kv-link", "tcp", "--allow-mixed-tensor-parallel"),
    "minimax-m2": ("--tensor-parallel-size", 2),
    "deepseek-v3": ("--tensor-parallel-size", 2),
}


@pytest.fixture(
    scope="module", params=[*SERVERS, *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW_SERVERS)]
)
def pair(request, tmp_path_factory, smollm_folder):
    folder = copy_tokenizer(smollm_folder, save_family(request.param, tmp_path_factory.mktemp("m"), vocab_size=49152))
    flags = "--engines", 2, "--router-mode", "disagg", *(SERVERS | SLOW_SERVERS)[request.param]
    with serve(folder, *flags) as server:
        yield server
        server.wait_until_idle()
        assert "Traceback" not in server.log


def test_handoffs_give_the_same_answer_in_any_batch(pair):
    assert_same_in_any_batch(pair, [completion(50, n=3), completion(300), completion(17, allowed_token_ids=[5, 6])])
    assert (pair.total("handoffs"), pair.total("handoff_fallbacks")) == (6, 0)


def test_a_picture_is_refused(pair):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    status, reply = pair.call(CHAT, chat(5) | {"messages": [{"role": "user", "content": [picture]}]})
    assert (status, "this model takes only text" in reply["error"]["message"]) == (400, True)


def test_a_stream_is_drained_with_its_cache_and_outlives_its_engine(pair):
    is_group = bool(pair.engines("rank_pids")[0])  # Its steps are slower, so a shorter stream lasts as long.
    body = completion(100, n=2, max_tokens=200 if is_group else 900)
    expected = joined_choices(pair.events(COMPLETIONS, body))
    with pair.counting("prefill_tokens", "migrations") as growth:
        with midstream(pair, COMPLETIONS, body | {"cache_salt": "drained"}) as drained:
            id = busiest(pair)["id"]
            pair.ok(f"/admin/engines/{id}/drain", b"")
        pair.ok(f"/admin/engines/{id}/resume", b"")
    assert (drained, sum(growth["prefill_tokens"]), sum(growth["migrations"])) == (expected, 100, 1)
    with midstream(pair, COMPLETIONS, body) as killed:
        psutil.Process(busiest(pair)["pid"]).kill()
    assert killed == expected
    wait_until(lambda: pair.engines("state") == ["ready"] * 2 and pair.total("restarts") == 1)
