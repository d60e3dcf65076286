"""The client library with several engines, which are killed, frozen and started again."""

import asyncio
import contextlib
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from ekiden import AsyncClient, Client, EngineUnavailableError, InvalidRequestError, NotFoundError
from ekiden_frontend.generation.outputs import join_outputs
from tests.support.live import PROMPT, update
from tests.support.models import MINILM
from tests.support.processes import frozen, launch, wait_until

SAMPLED = {"seed": 3, "n": 2, "logprobs": 1, "frequency_penalty": 0.5, "ignore_eos": True, "request_id": "mine"}
SHORT = SAMPLED | {"max_tokens": 8}


class Place:
    """An address, and the engine that now listens there. `client` talks to that one alone."""

    def __init__(self, address, stack, model, flags):
        self.address = address
        self.engine = None
        self._stack, self._model, self._flags = stack, model, flags

    def start(self, model=None):
        arguments = model or self._model, "--address", self.address, "--threads", 1, *self._flags
        self.engine = self._stack.enter_context(launch("engine", *arguments))
        self._client = None
        return self

    @property
    def client(self):
        if self._client is None:
            self._client = self._stack.enter_context(Client(self.engine.address))
        return self._client

    def kill(self):
        self.engine.process.kill()
        self.engine.process.wait()
        self.engine = None


@contextlib.contextmanager
def places_for(model, *flags):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        yield [Place(f"ipc://{folder}/{name}", stack, model, flags) for name in "ab"]


@pytest.fixture(scope="module")
def places(tiny_chat_folder):
    with places_for(tiny_chat_folder, "--enable-lora", "--enable-weight-updates") as both:
        yield both


@pytest.fixture
def pair(places):
    """Two engines that are up, and have done nothing."""
    for place in places:
        if place.engine is None:
            place.start()
    for place in places:
        place.client.reset()
    return places


def over(places, **options):
    return Client([place.address for place in places], **options)


def bits(outputs):
    return [(each.request_id, each.token_ids, each.text, each.logprobs, each.finish_reason) for each in outputs]


def wait_for_engines(client, count):
    blocks = client.info.kv_blocks
    wait_until(lambda: client.metrics().total_blocks // blocks == count)


def begin_endless(client, places, **options):
    """The pieces so far of a stream, the stream, and the places with its engine first."""
    stream = client.generate(PROMPT, max_tokens=30000, **SAMPLED, **options)
    pieces = [next(stream) for _ in range(10)]
    return pieces, stream, sorted(places, key=lambda place: not place.client.metrics().running)


def assert_goes_on_at(place, client, pieces, stream, **options):
    wait_until(lambda: place.client.metrics().generation_tokens > 20)
    client.abort("mine")
    choices = join_outputs([*pieces, *stream])
    longest = max(len(each.token_ids) for each in choices)
    expected = place.client.generate_batch([PROMPT], max_tokens=longest, **SAMPLED, **options)
    for ours, theirs in zip(choices, expected, strict=True):
        assert (ours.request_id, ours.finish_reason) == ("mine", "abort")
        assert ours.logprobs == theirs.logprobs[: len(ours.token_ids)]


def test_a_batch_is_shared_out_and_the_metrics_are_sums(pair):
    prompts = [[*PROMPT[index:], index] for index in range(8)]
    with over(pair) as client:
        outputs = client.generate_batch(prompts, **SHORT)
        counts = [place.client.metrics().generation_tokens for place in pair]
        assert min(counts) > 0
        assert client.metrics().generation_tokens == sum(counts) == 8 * 2 * 8
        assert sum(client.metrics().histograms["request_queue_time_seconds"].counts) >= 8
        client.reset()
        assert client.metrics().generation_tokens == 0
    assert bits(outputs) == bits(pair[0].client.generate_batch(prompts, **SHORT))
    for call in (client.metrics, lambda: next(client.generate(PROMPT))):
        with pytest.raises(EngineUnavailableError, match="closed"):
            call()


def test_leaving_a_stream_or_the_client_aborts_and_leaves_no_task(pair):
    async def main():
        async with AsyncClient([*(place.address for place in pair), pair[0].address + "-down"]) as client:
            left, kept = (client.generate(PROMPT, max_tokens=30000, ignore_eos=True) for _ in range(2))
            await anext(left), await anext(kept), await left.aclose()
            while (await client.metrics()).running != 1:
                pass
        with pytest.raises(EngineUnavailableError, match="the client is closed"):
            _ = [piece async for piece in kept]
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others)

    asyncio.run(main())
    wait_until(lambda: not any(place.client.metrics().held_blocks for place in pair))


def test_it_imports_no_torch_and_no_http_library(pair):
    program = f"""
import sys, ekiden
with ekiden.Client({[place.address for place in pair]}) as client:
    client.generate_batch(["a"], max_tokens=1)
print({{"torch", "numba", "starlette", "aiohttp"}} & sys.modules.keys())
"""
    result = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("set()\n", "")


@pytest.mark.parametrize(
    ("addresses", "problem"),
    [
        ([], "1 to 128"),
        ([f"ipc://{index}" for index in range(129)], "1 to 128"),
        ([5], "list of"),
        (None, "list of"),
        (["ipc://a", "ipc://a"], "twice"),
        (["localhost:5000"], "not an engine's address"),
        (["tcp://127.0.0.1:port"], "not an address"),
    ],
)
def test_a_bad_list_of_addresses_is_refused_at_once(addresses, problem):
    with pytest.raises(InvalidRequestError, match=problem) as raised:
        Client(addresses, timeout_s=None)
    assert raised.value.param == "address"


def test_with_no_engine_up_each_address_is_named(tmp_path):
    with pytest.raises(EngineUnavailableError, match=r"/a within 0\.05 s; .*/b within"):
        Client([f"ipc://{tmp_path}/a", f"ipc://{tmp_path}/b"], timeout_s=0.05)


def test_a_handoff_runs_between_the_engines_of_one_client(pair):
    with over(pair) as client:
        room = client.prep_recv(PROMPT, **SHORT)
        client.remote_send(PROMPT, room.prefix_matched_length, -1, room.ticket)
        outputs = join_outputs(client.start_generate(room.request_id))
        assert client.metrics().handoffs == 1
        client.abort(client.prep_recv(PROMPT, **SHORT).request_id)
        with pytest.raises(NotFoundError):
            next(client.start_generate("mine"))
        wait_until(lambda: client.metrics().held_blocks == 0)
    assert bits(outputs) == bits(pair[0].client.generate_batch([PROMPT], **SHORT))


def test_a_stream_with_an_adapter_survives_kills_and_an_engine_that_returns_is_used(
    pair, adapter_folders, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with over(pair) as client:
        adapter = client.load_adapter(adapter_folders["red"])
        assert client.load_adapter(adapter_folders["red"]) == adapter
        pieces, stream, (first, second) = begin_endless(client, pair, adapter=adapter)
        first.kill()
        assert_goes_on_at(second, client, pieces, stream, adapter=adapter)
        expected = second.client.generate_batch([PROMPT], adapter=adapter, **SHORT)

        with over(pair) as late:  # One of its engines is down at the start.
            room = client.prep_recv(PROMPT, adapter=adapter, **SHORT)
            second.kill()
            with ThreadPoolExecutor() as pool:
                waiting = pool.submit(client.generate_batch, [PROMPT], adapter=adapter, **SHORT)
                first.start()
                assert bits(waiting.result()) == bits(expected)
            assert bits(join_outputs(client.start_generate(room.request_id))) == bits(expected)
            assert bits(late.generate_batch([PROMPT], **SHORT)) != bits(expected)
            with pytest.raises(NotFoundError, match="this client has not loaded"):
                late.generate_batch([PROMPT], adapter=adapter)

        client.unload_adapter(adapter)
        with pytest.raises(NotFoundError):
            client.generate_batch([PROMPT], adapter=adapter)
        assert list(tmp_path.glob("ekiden-snapshots-*"))
    assert not list(tmp_path.glob("ekiden-snapshots-*"))


@pytest.mark.slow
def test_a_frozen_engine_is_left_and_taken_back_and_with_none_a_request_gives_up(pair):
    with over(pair, timeout_s=2) as client:
        pieces, stream, (first, second) = begin_endless(client, pair)
        with frozen(first.engine.process.pid):
            assert_goes_on_at(second, client, pieces, stream)
            with frozen(second.engine.process.pid), pytest.raises(EngineUnavailableError, match="ready for 2 s"):
                client.generate_batch([PROMPT], **SHORT)
        assert client.generate_batch([PROMPT], **SHORT)
        wait_for_engines(client, 2)
        wait_until(lambda: client.metrics().held_blocks == 0)


@pytest.mark.slow
def test_an_engine_of_another_fingerprint_never_serves(tiny_chat_folder, new_folder, caplog):
    with places_for(tiny_chat_folder) as (first, second):
        expected = first.start().client.generate_batch([PROMPT] * 4, **SHORT)
        with over([first, second]) as client:
            second.start(new_folder)
            wait_until(lambda: "differ in weights" in caplog.text)
            assert bits(client.generate_batch([PROMPT] * 4, **SHORT)) == bits(expected)
            assert second.client.metrics().steps == 0
        with pytest.raises(InvalidRequestError, match="differ in weights"):
            over([first, second])


@pytest.mark.slow
def test_no_reply_mixes_versions_when_a_server_updates_the_engines(tiny_chat_folder, new_folder):
    def update_through_a_server(place):
        with launch("serve", "--port", 0, "--attach", place.address, "--enable-weight-updates") as server:
            update(server, new_folder)

    with places_for(tiny_chat_folder, "--enable-weight-updates") as both:
        for place in both:
            place.start()
        old = both[0].client.generate_batch([PROMPT], **SHORT)
        for place in both:
            place.client.reset()
        with over(both) as client:
            pieces, stream, (first, second) = begin_endless(client, both)
            update_through_a_server(first)
            assert_goes_on_at(second, client, pieces, stream)
            assert bits(client.generate_batch([PROMPT], **SHORT)) == bits(old)

            _, stream, _ = begin_endless(client, both)
            second.kill()
            with pytest.raises(EngineUnavailableError, match="send the request again"):
                list(stream)
            new = first.client.generate_batch([PROMPT], **SHORT)
            assert bits(client.generate_batch([PROMPT], **SHORT)) == bits(new) != bits(old)
            assert client.info.weights == first.client.info.weights


@pytest.mark.slow
def test_embeddings_survive_a_kill():
    texts = [f"Runner number {index} passes the sash." for index in range(40)]
    with places_for(MINILM) as both:
        first, second = (place.start() for place in both)
        expected = first.client.embed(texts)
        second.client.reset()
        with over(both) as client, ThreadPoolExecutor() as pool:
            with frozen(first.engine.process.pid):
                vectors = pool.submit(client.embed, texts)
                wait_until(lambda: second.client.metrics().steps)
                assert not vectors.done()
                first.engine.process.kill()
            assert vectors.result() == expected
