"""LoRA adapters as clients choose them, and as operators load and unload them."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch

from tests.support.live import BODIES, PROMPT, EndlessStream, answers, bits_of, greedy_tokens
from tests.support.models import edit_json, load_in_float32, next_token_logprobs
from tests.support.processes import failure_of, wait_until

MESSAGES = [{"role": "user", "content": "Hi"}]
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


def names_in(server):
    return [each["id"] for each in server.ok("/v1/models")["data"]]


def module(name, folder, **fields):
    return {"lora_name": name, "lora_path": str(folder)} | fields


def test_an_adapter_has_the_logprobs_that_peft_gives(live, tiny_chat_folder, adapter_folders):
    token_ids, logprobs = map(list, zip(*greedy_tokens(live, 12, model="blue"), strict=True))
    model = load_in_float32(tiny_chat_folder)
    plain = next_token_logprobs(model, PROMPT + token_ids)[-12:]
    adapted = next_token_logprobs(peft.PeftModel.from_pretrained(model, adapter_folders["blue"]), PROMPT + token_ids)
    torch.testing.assert_close(torch.tensor(logprobs), adapted[-12:], atol=0.02, rtol=0)
    assert (plain - adapted[-12:]).abs().max() > 0.5


def test_a_request_has_the_same_bits_alone_and_among_more_adapters_than_there_are_slots(live, single, adapter_folders):
    live.ok(LOAD, module("green", adapter_folders["green"]))
    bodies = [body | {"model": model} for body in BODIES for model in ("base", "red", "blue", "green")]
    with ThreadPoolExecutor(len(bodies)) as pool:
        together = list(pool.map(lambda body: bits_of(live.ok("/v1/completions", body)), bodies))
    live.ok("/reset_prefix_cache", {})
    assert together == [bits_of(live.ok("/v1/completions", body)) for body in bodies]
    assert together[::4] == answers(single)
    assert len({fingerprint for fingerprint, _ in together}) == len({str(bits) for _, bits in together[:4]}) == 4
    live.ok(UNLOAD, {"lora_name": "green"})


def test_each_dialect_chooses_an_adapter_by_its_model(live):
    greedy = {"temperature": 0, "ignore_eos": True, "max_tokens": 8}
    for path, body in {
        "/v1/completions": greedy | {"prompt": "Hi"},
        "/v1/chat/completions": greedy | {"messages": MESSAGES},
        "/v1/responses": {"input": "Hi", "temperature": 0, "max_output_tokens": 8},
        "/v1/messages": greedy | {"messages": MESSAGES},
        "/inference/v1/generate": {"token_ids": [5, 6], "sampling_params": greedy},
        "/microserving/start_generate": greedy | {"prompt": "Hi", "begin": 0},
    }.items():
        base, red = (live.ok(path, body | {"model": model}) for model in ("base", "red"))
        assert (base["model"], red["model"]) == ("base", "red")
        made = [each.get("choices") or each.get("content") or each["output"][0]["content"] for each in (base, red)]
        assert made[0] != made[1], path
    assert live.ok("/v1/chat/completions/render", {"messages": MESSAGES, "model": "red"})["model"] == "red"
    assert live.ok("/tokenize", {"prompt": "Hi", "model": "red"})["count"] == 1
    status, reply = live.call("/v1/completions", {"prompt": "Hi", "lora_path": "red"})
    assert (status, "give its name as model" in reply["error"]["message"]) == (400, True)


def test_an_adapter_follows_the_verbs_of_a_handoff(live):
    body = BODIES[0] | {"model": "red", "user": "relay", "cache_salt": "relay", "end": -1}
    with live.counting("handoffs") as growth:
        room = live.ok("/microserving/prep_recv", body)
        live.ok("/microserving/remote_send", body | {"begin": 0, "kv_addr_info": room["kv_append_metadata"]})
        reply = live.ok("/microserving/start_generate", body | {"begin": -1})
    assert (bits_of(reply), sum(growth["handoffs"])) == (answers(live, model="red")[0], 1)


def test_a_name_is_loaded_replaced_and_unloaded_while_a_request_keeps_its_adapter(live, adapter_folders, tmp_path):
    name, snapshots = 'runs/"7" <b>', set(live.snapshots())
    folder = shutil.copytree(adapter_folders["green"], tmp_path / "adapter")
    assert live.ok(LOAD, module(name, folder)).startswith("Success")
    shutil.rmtree(folder)
    card = live.ok("/v1/models")["data"][-1]
    assert (names_in(live), card["parent"], card["root"]) == (["base", "red", "blue", name], "base", str(folder))
    stream = EndlessStream(live, model=name)
    assert live.metric("vllm:lora_requests_info", running_lora_adapters=name, max_lora="2") > 0
    assert live.call(LOAD, module(name, adapter_folders["red"]))[0] == 400
    live.ok(LOAD, module(name, adapter_folders["red"], load_inplace=True))
    assert answers(live, model=name) == answers(live, model="red")
    assert live.ok("/load_lora_adapter", module(name, adapter_folders["blue"])) == {"status": "ok"}
    assert answers(live, model=name) == answers(live, model="blue")
    live.ok(UNLOAD, {"lora_name": name})
    assert (
        live.call("/v1/completions", BODIES[0] | {"model": name})[0] == live.call(UNLOAD, {"lora_name": name})[0] == 404
    )
    assert live.ok("/admin/engines/1/drain", {})["drained"]  # So the stream has to be sent to an engine again.
    wait_until(lambda: live.engines("running")[0])
    live.ok("/admin/engines/1/resume", {})
    stream.abort()
    wait_until(lambda: set(live.snapshots()) == snapshots)
    assert live.metric("ekiden:lora_adapters") == 2
    live.ok(LOAD, module("green", adapter_folders["green"]))
    assert stream.tokens == greedy_tokens(live, len(stream.tokens), model="green")
    live.ok(UNLOAD, {"lora_name": "green"})


def test_an_adapter_that_cannot_be_served_is_refused_by_name(live, adapter_folders, new_folder, tmp_path):
    dora = shutil.copytree(adapter_folders["green"], tmp_path / "dora")
    edit_json(dora / "adapter_config.json", use_dora=True)
    before = answers(live, model="red")
    for body, named in [
        (module("red", dora, load_inplace=True), "use_dora"),
        (module("x", new_folder), "adapter_config.json"),
        (module("x", tmp_path / "nowhere"), "nowhere"),
        (module("base", adapter_folders["green"]), "model's own name"),
        (module("two\nlines", adapter_folders["green"]), "printable"),
        (module("", adapter_folders["green"]), "printable"),
    ]:
        status, reply = live.call(LOAD, body)
        assert (status, named in reply["error"]["message"]) == (400, True), reply
    assert (names_in(live), answers(live, model="red")) == (["base", "red", "blue"], before)


@pytest.mark.slow
def test_a_server_does_not_start_with_an_adapter_that_it_cannot_serve(tiny_chat_folder, adapter_folders):
    flags = "--enable-lora", "--max-lora-rank", 4, "--lora-modules", f"red={adapter_folders['red']}"
    line = failure_of("serve", tiny_chat_folder, "--port", 0, *flags)
    assert "cannot load the adapter 'red'" in line
    assert "--max-lora-rank" in line
