import asyncio
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
import zmq

from ekiden import AsyncClient, Client, EngineUnavailableError, InvalidRequestError
from ekiden_transport.client import connection
from ekiden_transport.protocol import codec
from ekiden_transport.protocol.messages import GetInfo
from tests.support.engines import request
from tests.support.processes import launch, wait_until

ENDLESS = {"max_tokens": 30000, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(tiny_chat_folder):
    with launch("engine", tiny_chat_folder) as running:
        yield running


@pytest.fixture
def library(engine):
    with Client(engine.address) as client:
        client.reset()
        yield client


def assert_stopped_early(client):
    wait_until(lambda: client.metrics().running == client.metrics().held_blocks == 0)
    assert client.metrics().generation_tokens < 30000


def test_a_stream_joins_to_the_batch_answer(library):
    options = {"max_tokens": 12, "seed": 1, "logprobs": 1, "ignore_eos": True}
    pieces = list(library.generate("Hello", **options))
    from_text, from_ids = library.generate_batch(["Hello", [19556]], **options)
    assert "".join(piece.text for piece in pieces) == from_text.text == from_ids.text
    assert [each for piece in pieces for each in piece.logprobs] == from_text.logprobs
    assert [piece.finish_reason for piece in pieces] == [None] * 11 + ["length"]
    assert library.metrics().generation_tokens == 36


def test_a_reader_that_cannot_keep_up_gets_the_same_tokens_in_fewer_pieces(engine, library, monkeypatch):
    monkeypatch.setattr(connection, "_BEHIND_FOR_S", 0)
    options = {"max_tokens": 100, "seed": 1, "ignore_eos": True}

    async def read():
        async with AsyncClient(engine.address) as client:
            first = await anext(stream := client.generate("Hello", **options))
            wait_until(lambda: library.metrics().generation_tokens == 100)  # This blocks the loop.
            return [first, *[piece async for piece in stream]]

    pieces = asyncio.run(read())
    assert len(pieces) < 100
    assert [id for each in pieces for id in each.token_ids] == library.generate_batch(["Hello"], **options)[0].token_ids


def test_a_batch_may_be_longer_than_the_queue_and_threads_may_share_a_client(library):
    prompts = [[index] for index in range(library.info.max_num_queued_reqs + 10)]
    outputs = library.generate_batch(prompts, max_tokens=1, temperature=0)
    with ThreadPoolExecutor(4) as pool:
        pieces = pool.map(lambda prompt: next(library.generate(prompt, max_tokens=1, temperature=0)), prompts[-20:])
    assert [piece.token_ids for piece in pieces] == [output.token_ids for output in outputs[-20:]]


@pytest.mark.parametrize(
    ("prompt", "options", "param"),
    [
        ("a", {"stop": 5}, "stop"),
        ("a", {"cache_salt": "\ud800"}, "cache_salt"),
        ([1.5], {}, "prompt"),
        ("a", {"top_p": 2}, "top_p"),
        ("a", {"tokens": 2}, "tokens"),
        ("a", {"n": "2"}, "n"),
        ([10**6], {}, "prompt"),
    ],
)
def test_a_bad_option_is_named(library, prompt, options, param):
    with pytest.raises(InvalidRequestError) as raised:
        next(library.generate(prompt, **options))
    assert raised.value.param == param


def test_abort_ends_every_choice(library):
    stream = library.generate("a", request_id="mine", n=2, **ENDLESS)
    next(stream)
    library.abort("mine")
    assert [piece.finish_reason for piece in stream if piece.finish_reason] == ["abort", "abort"]


def test_abort_reaches_the_unsent_prompts_of_a_batch(library):
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(library.generate_batch, [[5]] * 600, request_id="all", **ENDLESS)
        wait_until(lambda: library.metrics().running)
        library.abort("all")
        assert {output.finish_reason for output in batch.result()} == {"abort"}


def test_numpy_values_and_ranges_are_accepted(library):
    first, second = library.generate_batch([range(5, 9), np.arange(5, 9)], max_tokens=np.int64(2), top_p=np.float64(0))
    assert first.token_ids == second.token_ids


def test_leaving_a_loop_aborts(library):
    for _ in library.generate("a", **ENDLESS):
        break
    assert_stopped_early(library)


@pytest.mark.parametrize("how", ["close", "cancel", "cancel-batch", "disconnect"])
def test_ending_an_async_stream_aborts(engine, library, how):
    async def read(stream):
        return [piece async for piece in stream]

    async def main():
        async with AsyncClient(engine.address) as client:
            stream = client.generate("a", **ENDLESS)
            if how.startswith("cancel"):
                task = asyncio.create_task(read(stream) if how == "cancel" else client.generate_batch(["a"], **ENDLESS))
                await asyncio.to_thread(wait_until, lambda: library.metrics().running)
                task.cancel()
            else:
                await anext(stream)
            if how == "close":
                await stream.aclose()
            if how != "disconnect":
                await asyncio.to_thread(assert_stopped_early, library)

    asyncio.run(main())
    assert_stopped_early(library)


def test_a_client_needs_no_torch_and_its_death_frees_its_request(engine, library):
    program = f"""
import os, sys, ekiden
for output in ekiden.Client({engine.address!r}).generate("a", **{ENDLESS}):
    os._exit(len({{"torch", "numba", "starlette"}} & sys.modules.keys()) + 40)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 40
    assert_stopped_early(library)


def test_the_engine_drops_and_counts_malformed_messages_and_validates_the_rest(engine, library):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.connect(engine.address)

        def exchange(frames):
            socket.send_multipart(frames)
            return codec.decode_from_engine(socket.recv_multipart())

        for frames in ([b""], [b"ekiden/1"], [b"ekiden/1", b"\x80\x04K\x01."], [b"a", b"b", b"c"]):
            socket.send_multipart(frames)
        mistyped = msgspec.msgpack.encode({"type": "Submit", "request_id": "x", "prompt_token_ids": "text"})
        assert "prompt_token_ids" in exchange([b"ekiden/1", mistyped]).failures[0].message
        assert exchange(codec.encode(request("y", [10**6]))).failures[0].param == "prompt"
        assert exchange(codec.encode(GetInfo(1))).value == library.info
    assert library.metrics().malformed_messages == 5


def test_a_missing_engine_and_a_dying_one_are_errors(tiny_folder, tmp_path):
    with pytest.raises(EngineUnavailableError, match="no engine answered"):
        Client(f"ipc://{tmp_path}/none", timeout_s=0.05)
    with (
        launch("engine", tiny_folder, "--address", "tcp://127.0.0.1:0") as engine,
        Client(engine.address, timeout_s=None) as client,
    ):
        stream = client.generate([5], n=256, ignore_eos=True)
        next(stream)
        engine.process.send_signal(signal.SIGKILL)
        with pytest.raises(EngineUnavailableError, match="has stopped"):
            list(stream)
