"""Pauses, updates from a folder and roll-outs, over HTTP and with real kills."""

import contextlib
import json
import select
import shutil

import psutil
import pytest
import torch

from tests.support.live import (
    BODIES,
    EndlessStream,
    answers,
    bits_of,
    greedy_tokens,
    reply_to,
    update,
    version_of,
    wait_for_replacements,
)
from tests.support.load import steady_load
from tests.support.models import edit_json
from tests.support.processes import frozen, wait_until
from tests.support.updates import save_edited

NORM = "model.norm.weight"
MESSAGES = [{"role": "user", "content": "Hi"}]


def send_update(server, folder):
    return server.send("/update_weights", {"weight_dir": str(folder), "weight_version": "new"})


def kill(*pids):
    for pid in pids:
        psutil.Process(pid).kill()


def test_after_an_update_the_answers_are_those_of_a_fresh_server(live, single, fresh, new_folder, tmp_path):
    assert answers(live) == answers(single) != answers(fresh)  # This also fills the prefix caches.
    folder = shutil.copytree(new_folder, tmp_path / "step")
    num_snapshots, num_updates = len(live.snapshots()), live.metric("ekiden:weight_updates_total")
    assert live.ok("/pause?mode=wait", {}) == {"status": "paused"}
    label = update(live, folder)
    shutil.rmtree(folder)
    assert (live.ok("/is_paused"), live.metric("ekiden:paused")) == ({"is_paused": True}, 1)
    assert live.ok("/resume", {}) == {"status": "resumed"}
    with live.counting("handoffs") as growth:
        assert answers(live) == answers(fresh)
    assert sum(growth["handoffs"]) > 0
    assert answers(live, model="red") == answers(fresh, model="red")
    assert label == str(int(num_updates + 1)) == live.ok("/v1/completions", BODIES[0])["weight_version"]
    assert live.metric("ekiden:weight_version", engine="1") == num_updates + 1
    assert live.engines("weight_version") == [label] * 2
    update(live, single.ok("/v1/models")["data"][0]["root"])
    assert len(live.snapshots()) == num_snapshots


def test_each_dialect_says_which_version_made_its_reply(live, single):
    fingerprint = single.ok("/v1/completions", BODIES[0])["system_fingerprint"]
    spans = [{"version": "old", "start": 0, "end": 3}]
    common = {"return_weight_versions": True, "temperature": 0, "ignore_eos": True}
    for path, body in {
        "/v1/completions": {"prompt": "Hi", "max_tokens": 3},
        "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 3},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 3},
        "/v1/messages": {"messages": MESSAGES, "max_tokens": 3},
        "/inference/v1/generate": {"token_ids": [5], "sampling_params": {"max_tokens": 3, "ignore_eos": True}},
    }.items():
        reply = live.ok(path, body | common)
        assert (reply["weight_version"], reply["system_fingerprint"]) == ("old", fingerprint)
        assert reply.get("choices", [reply])[0]["weight_versions"] == spans
        streamed = live.ok(path, body | common | {"stream": True})
        assert '"weight_version":"old"' in streamed
        assert json.dumps(spans, separators=(",", ":")) in streamed


def as_pickle(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def cut_short(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def test_a_bad_update_changes_nothing(live, single, new_folder, tmp_path):
    cases = {tmp_path / "nowhere": "nowhere", "": "weight_dir", "a\0b": "folder"}
    for name, edit in {
        "missing": lambda tensors: tensors.pop(NORM),
        "shape": lambda tensors: tensors.update({NORM: tensors[NORM][:-1].clone()}),
        "nan": lambda tensors: tensors[NORM].fill_(torch.nan),
    }.items():
        cases[save_edited(new_folder, tmp_path / name, edit)] = NORM
    for spoil, named in {
        as_pickle: "safetensors",
        cut_short: "safetensors",
        lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.5): "config",
    }.items():
        folder = shutil.copytree(new_folder, tmp_path / str(len(cases)))
        spoil(folder)
        cases[folder] = named
    snapshots = set(live.snapshots())
    for folder, named in cases.items():
        status, reply = live.call("/update_weights", {"weight_dir": str(folder)})
        assert (status, named in reply["error"]["message"]) == (400, True), reply
    assert live.call("/update_weights", {})[0] == live.call("/finish_weight_update", {})[0] == 400
    assert (version_of(live), set(live.snapshots())) == ("old", snapshots)
    assert answers(live) == answers(single)


def test_a_pause_aborts_by_default_and_refuses_new_requests(live):
    stream = EndlessStream(live)
    assert live.call("/pause?mode=later", {})[0] == live.call("/pause", {"mode": "wait"})[0] == 400
    assert live.call("/pause?wait_for_inflight_requests=true", {})[0] == 400
    live.ok("/pause", {})
    assert stream.read_to_end()["finish_reason"] == "abort"
    assert (live.call("/v1/completions", BODIES[0])[0], live.call("/health")[0]) == (503, 200)


def test_a_pause_that_waits_returns_once_the_open_requests_have_ended(live):
    stream = EndlessStream(live)
    overtaken = live.send("/pause?mode=wait", {})
    wait_until(lambda: live.ok("/is_paused")["is_paused"])
    live.ok("/resume", {})
    assert reply_to(overtaken)[0] == 409
    pausing = live.send("/pause?mode=wait", {})
    wait_until(lambda: live.ok("/is_paused")["is_paused"])
    assert live.call("/v1/completions", BODIES[0])[0] == 503
    assert (live.ok("/load")["server_load"], select.select([pausing.sock], [], [], 0)[0]) == (1, [])
    stream.abort()
    assert reply_to(pausing) == (200, {"status": "paused"})


def test_a_request_that_is_kept_goes_on_with_the_new_weights_and_none_of_the_old_kv(live, single, fresh, new_folder):
    stream = EndlessStream(live)
    live.ok("/pause?mode=keep&clear_cache=false", {})
    queued = live.send("/v1/completions", BODIES[0])
    wait_until(lambda: live.ok("/load")["server_load"] == 2)
    live.wait_until_idle()
    update(live, new_folder, weight_version="new")
    live.ok("/resume", {})
    stream.read_until(lambda chunk: chunk["weight_version"] == "new")
    old, new = stream.abort()["weight_versions"]
    cut, tokens = old["end"], stream.tokens
    assert (old, new) == (
        {"version": "old", "start": 0, "end": cut},
        {"version": "new", "start": cut, "end": len(tokens)},
    )
    assert tokens[:cut] == greedy_tokens(single, cut)
    assert tokens[cut:] == greedy_tokens(fresh, len(tokens) - cut, after=[id for id, _ in tokens[:cut]])
    assert bits_of(reply_to(queued)[1]) == answers(fresh)[0]


def test_a_whole_reply_of_two_versions_has_no_fingerprint(live, new_folder):
    def wait_for_tokens():
        count = live.metric("vllm:generation_tokens_total")
        wait_until(lambda: live.metric("vllm:generation_tokens_total") > count)

    waiting = live.send("/v1/completions", BODIES[0] | {"max_tokens": 30000, "request_id": "whole"})
    wait_for_tokens()
    live.ok("/pause?mode=keep", {})
    update(live, new_folder, weight_version="new")
    live.ok("/resume", {})
    wait_for_tokens()
    live.ok("/abort_requests", {"request_ids": "whole"})
    _, reply = reply_to(waiting)
    assert (reply["system_fingerprint"], reply["weight_version"]) == (None, "new")
    assert [each["version"] for each in reply["choices"][0]["weight_versions"]] == ["old", "new"]


def test_kills_in_both_phases_of_an_update_leave_one_version_everywhere(live, fresh, new_folder):
    """One engine dies before it has checked the weights, and the other as soon as they have become current."""
    first, second = live.engines("pid")
    live.ok("/pause", {})
    psutil.Process(first).suspend()
    updating = send_update(live, new_folder)
    wait_until(lambda: live.ok("/weight_info")["is_updating"])
    assert version_of(live) == "old"
    kill(first)
    while version_of(live) == "old":  # With no sleep, so as to come during the refill if possible.
        pass
    kill(second)
    assert reply_to(updating) == (200, {"status": "ok", "weight_version": "new"})
    wait_for_replacements(live, [first, second])
    live.ok("/resume", {})
    for model in (None, "red"):
        for id in "01":
            reply = live.ok("/v1/completions", BODIES[0] | {"model": model}, {"x-data-parallel-rank": id})
            assert bits_of(reply) == answers(fresh, model=model)[0]


@pytest.mark.parametrize("has_kill", [False, True])
def test_under_load_a_roll_out_fails_no_request(live, single, fresh, new_folder, has_kill):
    """A stream holds the roll-out halfway. Its caller hangs up, and the last engine with the old weights may die."""
    expected = {"old": answers(single), "new": answers(fresh)}
    with steady_load(live, BODIES) as load:
        load.wait_for(4)
        stream = EndlessStream(live, model="red")
        with contextlib.closing(send_update(live, new_folder)):
            wait_until(lambda: any(reply["weight_version"] == "new" for _, reply in load.replies))
        assert live.engines("weight_version") == ["new", "old"]
        if has_kill:
            kill(pid := live.engines("pid")[1])
            wait_for_replacements(live, [pid])
            wait_until(lambda: live.engines("generation_tokens")[1] > 0)
        assert live.ok("/weight_info") == {"weight_version": "new", "is_updating": True}
        stream.abort()
        wait_until(lambda: not live.ok("/weight_info")["is_updating"])
        load.wait_for(8)
    assert live.engines("weight_version") == ["new", "new"]
    assert all(bits_of(reply) == expected[reply["weight_version"]][index] for index, reply in load.replies)
    assert {chunk["weight_version"] for chunk in stream.chunks} == {"old"}
    update(live, single.ok("/v1/models")["data"][0]["root"])
    assert stream.tokens == greedy_tokens(live, len(stream.tokens), model="red")


def test_two_callers_at_once_take_turns(live, single, new_folder, tiny_chat_folder):
    with frozen(live.engines("pid")[0]):
        first = send_update(live, new_folder)
        wait_until(lambda: live.ok("/weight_info")["is_updating"])
        second = live.send("/update_weights", {"weight_dir": str(tiny_chat_folder), "weight_version": "last"})
    assert [reply_to(each)[1]["weight_version"] for each in (first, second)] == ["new", "last"]
    assert (version_of(live), answers(live)) == ("last", answers(single))


def test_a_ticket_from_before_an_update_is_dropped_and_its_prompt_computed_again(live, fresh, new_folder):
    exported = live.ok(
        "/v1/completions", BODIES[0] | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    )
    update(live, new_folder)
    reply = live.ok("/v1/completions", BODIES[0] | {"kv_transfer_params": exported["kv_transfer_params"]})
    assert bits_of(reply) == answers(fresh)[0]


def test_the_routes_exist_only_with_the_flag_and_not_for_other_origins(live, fresh):
    theirs, ours = (set(each.ok("/openapi.json")["paths"]) for each in (fresh, live))
    assert {"/pause", "/update_weights", "/v1/load_lora_adapter", "/server_info"} <= ours - theirs
    for path in ours - theirs:
        (method,) = map(str.upper, live.ok("/openapi.json")["paths"][path])
        status, reply = fresh.call(path, method=method)
        assert (status, "--enable-weight-updates" in reply["error"]["message"]) == (404, True)
        assert live.call(path, headers={"origin": "https://other.example"}, method=method)[0] == 403
