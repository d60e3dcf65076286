"""What clients and peers send cannot make an engine keep much, or neglect its running requests."""

import gc
import threading
import tracemalloc
import weakref
from concurrent.futures import Future
from unittest import mock

import pytest
import zmq
from msgspec.structs import replace

from ekiden_engine import grammar as grammar_module
from ekiden_engine import server
from ekiden_engine.checkpoint.files import read_tokenizer_files
from ekiden_engine.grammar import Grammars
from ekiden_engine.handoff import context
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.kv.peers import PeerSockets
from ekiden_transport.net.sockets import listen
from ekiden_transport.protocol import codec
from ekiden_transport.protocol.messages import Outputs, PromptScores
from tests.support.engines import Collector, request
from tests.support.fake_model import fake_engine
from tests.support.network import KEYS

SIZE = 10_000
LARGE = {"vocab_size": SIZE, "max_model_len": 2 * SIZE, "kv_tokens": 2 * SIZE, "max_num_seqs": 64}


def bytes_held(engine, submits):
    """How much the engine has grown by, once these have come over the wire."""
    encoded = list(map(codec.encode, submits))
    tracemalloc.start()
    try:
        for frames in encoded:
            engine.add(codec.decode_to_engine(frames))
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "sampling",
    [
        {"logit_bias": dict.fromkeys(range(SIZE), 0.5)},
        {"allowed_token_ids": tuple(range(SIZE))},
        {"bad_words_token_ids": tuple(tuple(range(start, start + 100)) for start in range(0, SIZE, 100))},
        {"grammar": "a" * 20 * SIZE},
    ],
    ids=lambda sampling: next(iter(sampling)),
)
def test_prompts_with_one_sampling_share_a_compact_copy_of_it(sampling):
    engine, _ = fake_engine(grammars=mock.Mock(compile=lambda text: Future()), **LARGE)
    assert bytes_held(engine, [request(str(each), [each], **sampling) for each in range(10)]) < 30 * SIZE


def test_choices_share_a_compact_copy_of_their_prompt_even_if_they_were_resumed():
    engine, _ = fake_engine(**LARGE)
    resumed = [replace(request(str(each), range(SIZE)), first_choice=each, output_token_ids=[5]) for each in range(8)]
    assert bytes_held(engine, [request("whole", range(SIZE), n=8), *resumed]) < 10 * SIZE


def test_nothing_is_kept_of_a_request_whose_grammar_is_refused():
    refused = Future()
    refused.set_exception(InvalidRequestError("no such rule"))
    engine, _ = fake_engine(grammars=mock.Mock(compile=lambda text: refused))
    engine.on_outputs = collector = Collector()
    engine.add(request("r", [1], grammar="bad"))
    opened = weakref.ref(engine._requests.get("r"))
    engine.step()
    gc.collect()
    assert (collector.failures["r"].message, opened()) == ("no such rule", None)


@pytest.fixture(scope="module")
def grammars(tiny_chat_folder):
    return Grammars(read_tokenizer_files(tiny_chat_folder), 49152, (0,))


def test_large_grammars_leave_the_cache_but_are_shared_while_they_are_in_use(grammars, monkeypatch):
    monkeypatch.setattr(grammar_module, "_BUILT_BYTES_PER_S", 1e18)
    in_use = grammars.compile('start: "x"').result()
    grammars.compile('start: "y"').result()
    grammars.compile('start: "z"').result()
    assert list(grammars._cache) == ['start: "z"']
    assert grammars.compile('start: "x"').result() is in_use
    grammars._cache.clear()


def test_a_grammar_that_nobody_waits_for_any_more_is_not_compiled(grammars):
    engine, _ = fake_engine(grammars=grammars)
    is_free = threading.Event()
    for _ in range(2):
        grammars._pool.submit(is_free.wait)
    for request_id, text in enumerate(['start: "a"', 'start: "b"', 'start: "b"']):
        engine.add(request(str(request_id), [1], grammar=text))
    unwanted, wanted = map(grammars.compile, ['start: "a"', 'start: "b"'])
    engine.abort("0")
    engine.abort("1")
    is_free.set()
    assert unwanted.cancelled()
    assert wanted.result().first_mask.any()
    assert grammars.compile('start: "a"').result().first_mask.any()


def test_only_the_latest_verdicts_on_links_are_kept(monkeypatch):
    monkeypatch.setattr(context, "_JUDGED_LINKS", 2)
    shared = fake_engine()[0].handoffs._context
    for source in "abc":
        shared.judge_link(("tcp", source), source != "c")
    assert shared.is_link_sound == {("tcp", "b"): True, ("tcp", "c"): False}


def serve_until(engine, is_done, *submits):
    """Run the engine's server on a clock that stands still, and return what its client was sent."""
    step = engine.step

    def step_or_stop():
        if is_done():
            raise SystemExit
        return step()

    clock = mock.Mock(monotonic=lambda: 1.0, thread_time=iter(range(10**9)).__next__)  # Each message takes 1 s.
    with (
        listen(None) as (router, address),
        PeerSockets(KEYS, {}) as peers,
        zmq.Context() as sockets,
        sockets.socket(zmq.DEALER) as client,
        mock.patch.object(engine, "step", step_or_stop),
        mock.patch.object(server, "time", clock),
    ):
        client.rcvtimeo = 30_000
        client.connect(address)
        for each in submits:
            client.send_multipart(codec.encode(each))
        with pytest.raises(SystemExit):
            server.EngineServer(engine, router, peers, {}, None, enable_debug=False).run()
        received = []
        while sum(each.finish_reason is not None for outputs in received for each in outputs.tokens) < len(submits):
            received.append(codec.decode_from_engine(client.recv_multipart()))
        return received


def test_steps_go_on_between_messages_that_are_slow_to_read():
    engine, runner = fake_engine()
    submits = [request(str(each), [1], max_tokens=1) for each in range(8)]
    serve_until(engine, lambda: engine.metrics().generation_tokens == 8, *submits)
    assert runner.plans == [[(plan[0][0], 0, 1)] for plan in runner.plans]


def test_signs_of_life_do_not_come_with_every_step():
    engine, runner = fake_engine(max_num_batched_tokens=1)
    received = serve_until(engine, lambda: len(runner.plans) == 90, request("r", [1] * 90, max_tokens=1))
    assert received.count(Outputs()) <= 2


def test_prompt_logprobs_come_a_step_at_a_time_to_a_client_that_asks():
    def serve(splits):
        engine, runner = fake_engine(max_num_batched_tokens=8)
        submit = replace(request("r", range(30), max_tokens=1, prompt_logprobs=1), splits_prompt_logprobs=splits)
        received = serve_until(engine, lambda: len(runner.plans) == 4, submit)
        [output] = [each for outputs in received for each in outputs.tokens]
        return [each for outputs in received for each in outputs.scores], output.prompt_logprobs

    no_parts, whole = serve(splits=False)
    assert (no_parts, len(whole)) == ([], 29)
    assert serve(splits=True) == ([PromptScores("r", start, whole[start : start + 8]) for start in (0, 8, 16, 24)], [])
