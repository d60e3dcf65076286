"""The console in real Chromium, against a fleet with a key."""

import contextlib
import itertools
import json
import re
import shutil
import subprocess

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from ekiden._cli.http import printable
from tests.support.bodies import CHAT
from tests.support.processes import EKIDEN, failure_of, free_port, frozen, is_gone, launch, wait_until

KEY = {"x-api-key": "sesame"}
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def fleet(tiny_chat_folder, tmp_path_factory):
    flags = {"model": str(tiny_chat_folder), "prefill": 1, "decode": 1, "api-key": "sesame", "port": "99999"}
    flags["sse-keep-alive-interval"] = 0.01  # So that the page meets keep-alives.
    config = tmp_path_factory.mktemp("config") / "ekiden.toml"
    config.write_text("\n".join(f"{name} = {json.dumps(value)}" for name, value in flags.items()))
    with launch("serve", "--config", config, "--port", 0, "--served-model-name", MARKUP) as running:
        yield running


@pytest.fixture(scope="module")
def tab():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
        yield browser.new_page(reduced_motion="reduce")


@pytest.fixture
def page(fleet, tab):
    """Unlocked. It must raise nothing, keep to its content policy, and fetch from the server alone."""
    problems = []
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda message: "Failed to load" in message.text or problems.append(message.text),
        "request": lambda request: request.url.startswith(fleet.address) or problems.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.goto(fleet.address)
    if not tab.evaluate("sessionStorage.length"):
        unlock(tab, "sesame")
    expect(tab.locator(".engine")).to_have_count(2)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.unroute_all()
    assert not problems
    assert "Traceback" not in fleet.log


def unlock(page, key):
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type(f"{key}\n")


def ask(page, text, **settings):
    page.get_by_role("button", name="Settings").press("Enter")
    for name, value in ({"temperature": 0} | settings).items():
        page.fill(f"[name={name}]", str(value))
    page.fill("#prompt", text)
    page.keyboard.press("Enter")


def answer_to(fleet, text, max_tokens):
    body = {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": max_tokens}
    return fleet.ok(CHAT, body, KEY)["choices"][0]["message"]["content"]


def engines(fleet):
    return fleet.ok("/admin/engines", headers=KEY)["engines"]


def test_only_the_pages_own_files_are_open(fleet):
    assert fleet.call("/console/main.js")[0] == 200
    assert [fleet.call(f"/console/{name}")[0] for name in ("__init__.py", "..%2Fapp.py")] == [404, 404]
    assert [fleet.call("/admin/timelines/a", headers=headers)[0] for headers in ({}, KEY)] == [401, 404]


def test_a_wrong_key_is_refused_and_asked_for_again(page):
    page.evaluate("sessionStorage.clear()")
    page.reload()
    unlock(page, "wrong")
    expect(page.get_by_text("That key was refused.")).to_be_visible()
    unlock(page, "sesame")
    expect(page.locator("#health")).to_have_text("2 of 2 ready")
    expect(page.locator("#prompt")).to_be_focused()


def test_a_reply_has_its_speed_and_timeline_and_fits_a_phone_in_either_theme(page, fleet):
    ask(page, "Hello", max_tokens=12)
    expect(page.locator(".steps li")).to_have_text(["Engine 0 prefilled and handed off", "Engine 1 decoded 12 tokens"])
    expect(page.locator(".figures")).to_have_text(re.compile(r"s to first token.* tokens/s12 tokensReached the"))
    assert page.text_content(".answer") == answer_to(fleet, "Hello", 12)
    expect(page.locator(".chart b")).to_have_text([re.compile(r"\d.*s$")] * 3)

    page.set_viewport_size({"width": 320, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    page.set_viewport_size({"width": 1280, "height": 720})
    page.locator("#theme").press("Enter")
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 18, 22)")


def test_markup_is_shown_as_text_and_the_policy_forbids_it_anyway(page):
    chunk = {"choices": [{"delta": {"content": MARKUP, "reasoning": MARKUP}}], "usage": {"completion_tokens": 1}}
    events = "".join(f"data: {json.dumps(each)}\n\n" for each in (chunk, {"error": {"message": MARKUP}}))
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=events))
    ask(page, MARKUP)
    for selector in ("#model", ".question", ".reasoning", ".answer", ".reply .error"):
        expect(page.locator(selector)).to_have_text(MARKUP)
    assert "require-trusted-types-for" in page.request.get(page.url).headers["content-security-policy"]


def test_a_refused_message_is_explained_logged_and_given_back(page, fleet):
    ask(page, "Hello", max_tokens=10**6)
    expect(page.locator(".reply .error")).to_contain_text("32768")
    expect(page.locator("#prompt")).to_have_value("Hello")
    assert fleet.log.count("refused with 400") == 1


def test_cards_and_charts_follow_engine_ids_when_one_has_left(page, fleet):
    listed = [engine | {"id": 2 * engine["id"]} for engine in engines(fleet)]
    page.route("**/admin/engines", lambda route: route.fulfill(json={"engines": listed}))
    counts = itertools.count()
    series = 'vllm:generation_tokens_total{engine="2"}'
    page.route("**/metrics", lambda route: route.fulfill(body=f"{series} {next(counts)}\n"))
    expect(page.locator(".engine h3")).to_have_text(["Engine 0", "Engine 2"])
    expect(page.locator(".chart path[style*='--engine-2']")).to_have_count(1)


def test_a_second_handoff_says_which_engine_rebuilt_what(page):
    stages = [("lost", 1), ("prefill", 0), ("handoff", 0), ("prefill", 2), ("decode", 2)]
    events = [{"stage": stage, "engine": id, "at_s": 1, "num_output_tokens": 5} for stage, id in stages]
    page.route("**/admin/timelines/*", lambda route: route.fulfill(json={"elapsed_s": 2, "events": events}))
    ask(page, "Hello", max_tokens=8)
    expect(page.locator(".steps")).to_contain_text("0 handed off the prompt's KVEngine 2 rebuilt the reply's KV")


def test_a_wrong_key_is_told_from_none_in_the_terminal(fleet):
    assert "needs its API key" in failure_of("status", "--url", fleet.address)
    assert "refused that API key" in failure_of("status", "--url", fleet.address, "--api-key", "wrong")


def test_a_reply_survives_a_drain_and_a_killed_engine_until_it_is_stopped(page, fleet):
    first, second = (page.get_by_role("region", name=f"Engine {id}") for id in range(2))
    ask(page, "Run")
    expect(page.locator(".steps")).to_contain_text("Engine 1 is decoding")
    second.get_by_role("button", name="Drain").press("Enter")
    expect(page.locator(".steps")).to_contain_text("Engine 1 passed it onEngine 0 received the KVEngine 0 took over")
    expect(second.get_by_role("button", name="Resume")).to_be_focused()
    page.keyboard.press("Enter")
    expect(second.locator(".state")).to_have_text("ready")

    psutil.Process(engines(fleet)[0]["pid"]).kill()
    expect(page.locator(".steps")).to_contain_text("Engine 0 was lostEngine 1 rebuilt the KVEngine 1 took over")
    expect(page.locator(".takeover")).to_have_count(2)
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".ending")).to_have_text("Stopped")
    wait_until(lambda: not any(engine["running"] for engine in engines(fleet)))
    num_tokens = int(page.locator(".figures b").last.text_content())
    assert answer_to(fleet, "Run", num_tokens).startswith(page.text_content(".answer"))

    first.get_by_role("button", name="Both").press("Space")
    expect(first.get_by_role("button", pressed=True)).to_have_text("Both")
    assert engines(fleet)[0]["role"] == "both"


def test_the_console_and_the_terminal_finish_their_replies_after_the_whole_server_is_killed(
    tab, tiny_chat_folder, tmp_path
):
    command, max_tokens = ("serve", tiny_chat_folder, "--port", free_port(), "--threads", 1), 800
    chatting = [*EKIDEN, "chat", "Run", "--temperature", "0", "--max-tokens", str(max_tokens), "--url"]
    with contextlib.ExitStack() as stack:
        doomed = stack.enter_context(launch(*command))
        tab.goto(doomed.address)
        engine = psutil.Process(doomed.engines("pid")[0])
        with frozen(engine.pid):  # So that the two replies start together.
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            chat = stack.enter_context(subprocess.Popen([*chatting, doomed.address], bufsize=0, **pipes))
            stack.callback(chat.kill)
            ask(tab, "Run", max_tokens=max_tokens)
            wait_until(lambda: doomed.ok("/load")["server_load"] == 2)
        processes = [psutil.Process(doomed.process.pid), *doomed.children]
        printed = chat.stdout.read(20)
        engine.suspend()
        stack.callback(lambda: is_gone(engine) or engine.kill())
        expect(tab.locator(".answer")).not_to_be_empty()
        for process in processes:
            process.kill()
        expect(tab.locator(".resuming")).to_contain_text("Lost the server")
        tab.screenshot(path=tmp_path / "lost.png")

        restarted = stack.enter_context(launch(*command))
        expect(tab.locator(".ending")).to_have_text("Reached the token limit")
        expect(tab.locator(".figures")).to_contain_text(f"{max_tokens} tokens")
        expect(tab.locator(".takeover.resumed")).to_have_count(1)
        expect(tab.locator(".resuming")).to_be_hidden()
        tab.locator(".takeover.resumed").scroll_into_view_if_needed()
        tab.screenshot(path=tmp_path / "resumed.png")
        expected = answer_to(restarted, "Run", max_tokens)
        assert tab.text_content(".answer") == expected
        rest, remarks = chat.communicate()
        assert (printed + rest).decode() == f"{printable(expected)}\n"
        assert re.search(rb"lost the server.*resumed", remarks, re.DOTALL)
        tab.goto("about:blank")


def test_the_wait_for_a_lost_server_ends_with_stop_with_a_refusal_or_in_time(page):
    chunk = {"choices": [{"delta": {"content": "Half"}}], "usage": {"completion_tokens": 1}}
    statuses = [503]

    def answer(route):
        if route.request.headers.get("last-event-id") == "one":
            return route.fulfill(status=statuses[-1], json={"error": {"message": "Not now."}})
        return route.fulfill(body=f'data: {json.dumps(chunk)}\nid: one\n\ndata: {{"cut": "off"}}\nid: two\n')

    def lose_the_server():
        page.reload()
        ask(page, "Hello")
        expect(page.locator(".resuming")).to_contain_text("Lost the server")

    page.route(f"**{CHAT}", answer)
    lose_the_server()
    page.keyboard.press("Escape")
    expect(page.locator(".ending")).to_have_text("Stopped")
    lose_the_server()
    page.evaluate("() => { Date.now = () => Infinity }")
    expect(page.locator(".reply .error")).to_have_text("The reply could not be resumed within 120 s. Not now.")
    lose_the_server()
    statuses.append(409)
    expect(page.locator(".reply .error")).to_have_text("Not now.")
    expect(page.locator(".answer")).to_have_text("Half")
