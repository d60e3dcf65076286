"""Updates and adapters on engines that run by themselves, under several frontends, a router and Ray."""

import contextlib

import psutil
import pytest

from ekiden import Client, NotFoundError
from tests.support.live import (
    BODIES,
    PROMPT,
    EndlessStream,
    answers,
    bits_of,
    greedy_tokens,
    reply_to,
    update,
    wait_for_replacements,
)
from tests.support.processes import failure_of, launch, serve, wait_until

LIVE = "--enable-weight-updates", "--enable-lora"


@pytest.fixture(scope="module")
def engines(tiny_chat_folder):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(launch("engine", tiny_chat_folder, "--threads", 1, *LIVE)) for _ in range(2)]


def attached_to(engine, *flags):
    return launch("serve", "--port", 0, "--attach", engine.address, *flags)


def test_the_client_library_uses_an_adapter(engines, live, adapter_folders):
    with Client(engines[0].address) as client:
        adapter = client.load_adapter(adapter_folders["red"])
        options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 0, "adapter": adapter}
        (output,) = client.generate_batch([PROMPT], **options)
        assert [(each.token_id, each.logprob) for each in output.logprobs] == greedy_tokens(live, 8, model="red")
        client.unload_adapter(adapter)
        with pytest.raises(NotFoundError):
            client.generate_batch([PROMPT], **options)


def test_attached_engines_are_updated_and_one_that_joins_catches_up(
    engines, single, fresh, new_folder, adapter_folders
):
    """With one engine, new requests wait for the old one. A second frontend follows the engine that it shares."""
    key = {"authorization": "Bearer secret"}
    flags = *LIVE, "--lora-modules", f"red={adapter_folders['red']}"
    with attached_to(engines[0], *flags) as front, attached_to(engines[0], LIVE[0], "--api-key", "secret") as other:
        assert other.call("/update_weights", {"weight_dir": str(new_folder)})[0] == 401
        stream = EndlessStream(front)
        updating = front.send("/update_weights", {"weight_dir": str(new_folder)})
        wait_until(lambda: front.ok("/weight_info")["weight_version"] == "1")
        waiting = front.send("/v1/completions", BODIES[0])
        assert bits_of(other.ok("/v1/completions", BODIES[0], key)) == answers(single)[0]
        stream.abort()
        assert (reply_to(updating)[0], bits_of(reply_to(waiting)[1])) == (200, answers(fresh)[0])
        assert stream.tokens == greedy_tokens(single, len(stream.tokens))
        assert bits_of(other.ok("/v1/completions", BODIES[0], key)) == answers(fresh)[0]

        front.ok("/admin/engines", {"address": engines[1].address})
        assert front.call("/admin/engines/0", method="DELETE")[0] == 200
        assert answers(front, model="red") == answers(fresh, model="red")


@pytest.mark.slow
def test_an_engine_without_the_flags_is_refused(engines, tiny_chat_folder):
    with launch("engine", tiny_chat_folder, "--threads", 1) as plain, attached_to(engines[0], *LIVE) as front:
        assert LIVE[0] in failure_of("serve", "--port", 0, "--attach", plain.address, LIVE[0])
        status, reply = front.call("/admin/engines", {"address": plain.address})
        assert (status, LIVE[0] in reply["error"]["message"]) == (400, True)


@pytest.mark.slow
def test_a_router_refuses_updates_and_leaves_out_an_endpoint_that_has_had_one(
    live, single, tiny_chat_folder, new_folder
):
    ports = [each.address.rpartition(":")[2] for each in (live, single)]
    flags = "--router-port", 0, "--router-mode", "round-robin", "--endpoint-ports", *ports
    with launch("router", tiny_chat_folder, *flags) as router:
        status, reply = router.call("/pause", {})
        assert (status, "`ekiden router` takes no weights" in reply["error"]["message"]) == (404, True)
        stream = EndlessStream(router)
        live.ok("/pause?mode=keep", {})
        update(live, new_folder)
        live.ok("/resume", {})
        assert answers(router) == answers(single)
        stream.abort()
        assert stream.tokens == greedy_tokens(single, len(stream.tokens))


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--cluster", "ray"), ("--tensor-parallel-size", 2)], ids=["ray", "group"])
def test_a_replacement_catches_up_on_ray_and_as_a_group(tiny_chat_folder, new_folder, adapter_folders, flags):
    flags = *flags, *LIVE, "--lora-modules", f"red={adapter_folders['red']}"
    with serve(new_folder, *flags) as server:
        expected = answers(server), answers(server, model="red")
    with serve(tiny_chat_folder, *flags) as server:
        update(server, new_folder)
        assert (answers(server), answers(server, model="red")) == expected
        pid = server.engines("rank_pids")[0][-1]
        killed = server.engines("pid")
        psutil.Process(pid).kill()
        wait_for_replacements(server, killed)
        assert (answers(server), answers(server, model="red")) == expected
