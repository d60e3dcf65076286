"""Long texts and conversations give the same tokens as ever, for a bounded cost."""

import asyncio
import itertools
import json
import random

import pytest

from ekiden_frontend.text import sandbox, windows
from ekiden_frontend.text import tokenizer as tokenizer_module
from ekiden_frontend.text.chat_template import ChatTemplate
from ekiden_frontend.text.tokenizer import Tokenizer, Truncation
from ekiden_transport.errors import InvalidRequestError, PromptTooLongError
from tests.support.small_tokenizers import KINDS, TEXT, trained_tokenizer

UNITS = [
    *("a", "ab", "A", "'s", "=", ".", "1", "1234567", "٣", " ", "\n", " \n", "\t", "\x00"),
    *("駅伝", "龘", "🎽", "é", "e\u0301", "\ufdfa", "<mask>", "</s>"),
]


def make_tokenizer(kind):
    return Tokenizer({"tokenizer.json": trained_tokenizer(kind).to_str().encode()})


def awkward_text(rng):
    """Prose, long runs of one unit, and long mixtures of a few."""
    pieces = []
    for _ in range(6):
        start = rng.randrange(len(TEXT))
        pieces.append(TEXT[start : start + rng.randint(1, 600)])
        pieces.append(rng.choice(UNITS) * rng.choice([1, 50, rng.randint(1, 1200)]))
        pieces.append("".join(rng.choices(rng.sample(UNITS, 3), k=rng.randint(1, 400))))
    return "".join(pieces)


@pytest.mark.parametrize("kind", KINDS)
def test_windows_give_the_tokens_and_offsets_of_the_whole_text(kind, monkeypatch):
    monkeypatch.setattr(windows, "_STRIDE_CHARS", 700)
    tokenizer = make_tokenizer(kind)
    for seed in range(12):
        rng = random.Random(seed)
        text, adds_special_tokens = awkward_text(rng), seed % 2 == 0
        whole = tokenizer.backend.encode(text, add_special_tokens=adds_special_tokens)
        assert asyncio.run(tokenizer.encode(text, adds_special_tokens, 10**6)) == whole.ids
        if seed % 3 == 0:
            starts = list(itertools.accumulate((start for start, _ in whole.offsets), max))
            assert asyncio.run(tokenizer.offsets(text, adds_special_tokens)) == starts
            cut = Truncation(rng.randint(1, 900), rng.choice(["left", "right"]))
            assert asyncio.run(tokenizer.encode(text, adds_special_tokens, 10**6, cut)) == cut.apply(whole.ids)


@pytest.mark.parametrize("kind", ["llama3", "roberta", "llama2"])
def test_one_giant_word_is_tokenized_in_stretches(kind):
    backend, text = trained_tokenizer(kind), "a" * (windows.MAX_WINDOW_CHARS + 9999)
    stretches = list(windows.tokenize_in_windows(backend, text, True))
    assert len(stretches) > 8
    assert [each for stretch in stretches for each in stretch.token_ids] == backend.encode(text).ids


@pytest.mark.parametrize(("kind", "unit"), [("llama3", " "), ("bert", "a")])
def test_a_run_that_no_window_can_hold_is_refused(kind, unit):
    with pytest.raises(InvalidRequestError, match=f"limit of {windows.MAX_WINDOW_CHARS} characters"):
        asyncio.run(make_tokenizer(kind).encode(unit * 200_000, True, 10**6))


def test_counting_stops_once_a_text_is_far_too_long(monkeypatch):
    monkeypatch.setattr(tokenizer_module, "MAX_COUNTED_TOKENS", 20_000)
    with pytest.raises(PromptTooLongError, match="more than 20000 tokens"):
        asyncio.run(make_tokenizer("llama3").encode("x." * 20_000, True, 19_000))


def test_a_short_text_does_not_wait_for_the_long_ones_before_it():
    tokenizer = make_tokenizer("llama3")

    async def count_finished_first():
        long_ones = [asyncio.create_task(tokenizer.encode(TEXT * 100, True, 10**7)) for _ in range(8)]
        await asyncio.sleep(0)
        await tokenizer.encode(TEXT[:5000], True, 10**7)
        return sum(task.done() for task in long_ones)

    assert asyncio.run(count_finished_first()) == 0


def render(source, messages=(), **variables):
    template = ChatTemplate({"chat_template.jinja": source.encode()})
    return template.render([{"role": "user", "content": each} for each in messages], variables=variables)


def test_a_template_may_not_be_given_or_write_too_much(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_RENDERED_CHARS", 1000)
    echo = "{% for each in messages %}{{ header }}{{ each.content }}{% endfor %}"
    assert render(echo, ["a" * 400] * 2) == "a" * 800
    with pytest.raises(PromptTooLongError, match="more than 1000 characters"):
        render("{{ raise_exception('it ran') }}", tools=[{"a": ["b" * 1000]}])
    with pytest.raises(PromptTooLongError, match="more than 1000 characters"):
        render(echo, ["a"] * 3, header="b" * 400)


def test_a_template_that_would_run_for_hours_is_stopped(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_RENDER_CPU_S", 0.01)
    cubic = "{% for _ in messages %}" * 3 + "{% if _.role == 'tool' %}{% endif %}" + "{% endfor %}" * 3
    with pytest.raises(InvalidRequestError, match=r"takes more than 0\.01 s"):
        render(cubic, ["a"] * 3000)


@pytest.mark.parametrize("indent", [None, 4])
def test_json_of_many_values_is_the_same_as_that_of_few(indent):
    tools = [{"é": [0.1, None, True, "<\n>", {}, []] * 10_000}]
    expected = json.dumps(tools, ensure_ascii=False, indent=indent)
    assert render("{{ tools | tojson(indent=indent) }}", tools=tools, indent=indent) == expected
