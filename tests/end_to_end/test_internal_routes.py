"""The private routes on which `ekiden router` sends a server the engine's own messages."""

import asyncio
import contextlib
import secrets
from unittest import mock

import aiohttp
import msgspec
import pytest

from ekiden import SamplingParams, Submit
from ekiden_frontend.fleet.remote import wire
from ekiden_frontend.fleet.remote.ekiden_endpoint import EkidenEndpoint
from ekiden_transport.errors import StartupError
from ekiden_transport.protocol.messages import Abort, Image, Outputs, PrepRecv, StartGenerate
from tests.support.bodies import COMPLETIONS, completion, fresh_prompt
from tests.support.engines import make_info
from tests.support.processes import wait_until


def submit(prompt, **sampling):
    return Submit(secrets.token_hex(8), prompt, SamplingParams(**{"seed": 3, "ignore_eos": True} | sampling))


@contextlib.contextmanager
def opened(server, message):
    """Yields an iterator over the `Outputs` of the reply. Leaving hangs up."""
    with contextlib.closing(server.send(wire.OPEN_PATH, wire.encode_opening(message))) as connection:
        response = connection.getresponse()
        assert response.status == 200, response.read()
        lengths = iter(lambda: response.read(4), b"")
        yield (msgspec.msgpack.decode(response.read(int.from_bytes(each)), type=Outputs) for each in lengths)


def tokens_in(frames):
    return [token_id for outputs in frames for output in outputs.tokens for token_id in output.token_ids]


def test_a_resumed_choice_goes_on_exactly_and_is_counted(single):
    body = completion(20, n=2)
    expected = single.ok(COMPLETIONS, body)["choices"][1]["token_ids"]
    resumed = msgspec.structs.replace(
        submit(body["prompt"], max_tokens=12), first_choice=1, output_token_ids=expected[:5]
    )
    before = single.metric("vllm:generation_tokens_total")
    with opened(single, resumed) as frames:
        assert tokens_in(frames) == expected[5:]
    assert single.metric("vllm:generation_tokens_total") == before + 7


def test_long_prompt_logprobs_reach_a_router_in_parts(single):
    request = submit(fresh_prompt(600), max_tokens=1, prompt_logprobs=1)
    fingerprint = single.ok("/v1/models")["data"][0]["ekiden_fingerprint"]
    with opened(single, request) as frames:
        [[whole]] = [outputs.tokens for outputs in frames]

    async def through_endpoint():
        async with aiohttp.ClientSession() as session:
            endpoint = await EkidenEndpoint.connect(single.address, session, make_info(fingerprint=fingerprint))
            with contextlib.closing(endpoint), mock.patch.object(endpoint, "_take", wraps=endpoint._take) as take:
                [output] = [each async for each in endpoint.open(request)]
            return output, [len(part.logprobs) for call in take.call_args_list for part in call.args[2].scores]

    output, part_lengths = asyncio.run(through_endpoint())
    assert (output.prompt_logprobs, part_lengths) == (whole.prompt_logprobs, [512, 87])


def test_a_reservation_is_started_by_name_and_released_by_hanging_up(single):
    body = completion(40)
    request = submit(body["prompt"], max_tokens=12)
    start = wire.encode_control(StartGenerate(request.request_id, -1))
    with opened(single, PrepRecv(request, -1)) as frames:
        assert next(frames).reservations[0].prefix_matched_length == 0
        assert single.call(wire.OPEN_PATH, wire.encode_opening(request))[0] == 400  # Its id is taken.
        assert single.ok("/load") == {"server_load": 0}  # It is not generating yet.
    single.wait_until_idle()
    assert single.call(wire.CONTROL_PATH, start)[0] == 404

    before = single.metric("vllm:generation_tokens_total")
    with opened(single, PrepRecv(request, -1)) as frames:
        single.ok(wire.CONTROL_PATH, start)
        assert tokens_in(frames) == single.ok(COMPLETIONS, body)["choices"][0]["token_ids"]
    assert single.metric("vllm:generation_tokens_total") == before + 24


def test_choices_are_aborted_one_by_one(single):
    request = submit(fresh_prompt(5), n=2, max_tokens=30000)
    before = single.metric("vllm:request_success_total", finished_reason="stop")
    with opened(single, request) as frames:
        next(frames)
        next(frames)  # Each choice has now had a token.
        single.ok(wire.CONTROL_PATH, wire.encode_control(Abort(request.request_id, 0)))
        wait_until(lambda: single.total("running") == 1)
        single.ok(wire.CONTROL_PATH, wire.encode_control(Abort(request.request_id, 1)))
        assert len(tokens_in(frames)) < 30000
    single.wait_until_idle()
    wait_until(lambda: f"{request.request_id} finished" in single.log)
    assert single.ok("/load") == {"server_load": 0}
    assert single.metric("vllm:request_success_total", finished_reason="stop") == before + 2


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"prompt_token_ids": [10**6]}, "outside the vocabulary"),
        ({"sampling": SamplingParams(n=0)}, "n must be between"),
        ({"sampling": SamplingParams(grammar="start: missing")}, "cannot be compiled"),
        ({"sampling": SamplingParams(allowed_token_ids=(5,) * 10**6)}, "length <= 400000"),
        ({"images": [Image([b""], b"digest", b"file")]}, "takes only text"),
        ({"pin_prompt": True}, "needs --enable-debug"),
        ({"export_kv": True}, "cannot be forwarded"),
        ({"request_id": "two\nlines"}, "printable ASCII"),
    ],
)
def test_a_message_gets_the_checks_of_a_public_route(single, changes, reason):
    request = msgspec.structs.replace(submit([5], max_tokens=1), **changes)
    status, reply = single.call(wire.OPEN_PATH, wire.encode_opening(request))
    assert (status, reason in reply["error"]["message"]) == (400, True), reply


def test_tiles_that_a_caller_made_itself_are_never_used(single):
    request = msgspec.structs.replace(submit([5], max_tokens=1), images=[Image([b"tile"], b"digest")])
    with contextlib.closing(single.send(wire.OPEN_PATH, msgspec.msgpack.encode(wire.OpenBody(request)))) as connection:
        response = connection.getresponse()
        assert (response.status, b"message.images" in response.read()) == (400, True)


@pytest.mark.parametrize("path", [wire.OPEN_PATH, wire.CONTROL_PATH])
@pytest.mark.parametrize("body", [b"", b"{}", b"\x91" * 4000, msgspec.msgpack.encode({"message": {"type": "Reset"}})])
def test_a_body_that_is_no_such_message_is_refused(single, path, body):
    status, reply = single.call(path, body)
    assert (status, "not a message for an engine" in reply["error"]["message"]) == (400, True)


def test_a_control_message_is_small(single):
    status, reply = single.call(wire.CONTROL_PATH, wire.encode_control(Abort("a" * 5000)))
    assert (status, reply["error"]["message"]) == (413, "the request body is larger than 4096 bytes")


def test_they_are_not_advertised(single):
    assert [path for path in single.ok("/openapi.json")["paths"] if "internal" in path] == []


def test_the_first_releases_router_is_told_to_upgrade(single):
    status, reply = single.call(COMPLETIONS, completion(5, return_engine_outputs=True))
    assert (status, "upgrade the router" in reply["error"]["message"]) == (400, True)


def test_a_router_refuses_a_server_that_lacks_them(single):
    async def connect():
        async with aiohttp.ClientSession() as session:
            await EkidenEndpoint.connect(f"{single.address}/no-routes-here", session, make_info())

    with pytest.raises(StartupError, match="runs another release of Ekiden"):
        asyncio.run(connect())


def test_a_request_for_another_fingerprint_is_refused(single):
    own = single.ok("/v1/models")["data"][0]["ekiden_fingerprint"]
    body = wire.encode_opening(submit([5], max_tokens=1))
    for fingerprint, status in [(own, 200), (own | {"weights": "older"}, 412)]:
        headers = {"if-match": wire.fingerprint_tag(fingerprint)}
        with contextlib.closing(single.send(wire.OPEN_PATH, body, headers)) as connection:
            response = connection.getresponse()
            response.read()
            assert response.status == status
