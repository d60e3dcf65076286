"""The work on a reply is in proportion to its length, whatever is in it, and the text is the same as ever."""

import asyncio
import random
import threading

import pytest

from ekiden_frontend.text import detokenizer as detokenizer_module
from ekiden_frontend.text import markup, reader, stops
from ekiden_frontend.text.detokenizer import Detokenizer, decode_all
from ekiden_frontend.text.parsing.calls import MAX_REREAD_CHARS
from ekiden_frontend.text.reply_parser import ReplyLayout, ReplyParser, join_parts
from ekiden_frontend.text.stops import StopMatcher
from ekiden_frontend.text.tokenizer import INLINE_TOKENS, Tokenizer
from ekiden_transport.errors import InvalidRequestError
from tests.support.small_tokenizers import trained_tokenizer

CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'


@pytest.fixture(params=["llama3", "llama2"])
def tokenizer(request):
    return Tokenizer({"tokenizer.json": trained_tokenizer(request.param).to_str().encode()})


def ids_of(tokenizer, *pieces):
    by_bytes = {tokenizer.token_bytes(each): each for each in range(tokenizer.backend.get_vocab_size())}
    return [by_bytes[piece] for piece in pieces]


def trace(tokenizer, token_ids):
    """Each token's offset and piece of text, and then the rest of the text."""
    detokenizer = Detokenizer(tokenizer, frozenset(), follows_text=False)
    return [(detokenizer.offset, detokenizer.push(each)) for each in token_ids], detokenizer.flush()


def test_broken_characters_decode_as_if_every_token_were_kept(tokenizer, monkeypatch):
    alphabet = ids_of(tokenizer, *(bytes([byte]) for byte in b"\xf0\x9f\x8e\xbd\xe9\xc3a"), "\ufffd".encode())
    for seed in range(150):
        rng = random.Random(seed)
        token_ids = rng.choices(alphabet, [rng.random() ** 2 for _ in alphabet], k=60)
        with monkeypatch.context() as patch:
            patch.setattr(detokenizer_module, "_MAX_CHAR_TOKENS", len(token_ids))
            steps, rest = trace(tokenizer, token_ids)
        assert trace(tokenizer, token_ids) == (steps, rest)
        (decoded,) = asyncio.run(decode_all(tokenizer, [token_ids], "tokens", with_offsets=True))
        assert decoded == (tokenizer.decode(token_ids), [offset for offset, _ in steps])


@pytest.mark.parametrize("piece", [b"\xe9", "\ufffd".encode()])
def test_a_run_of_broken_characters_is_not_decoded_over_and_over(tokenizer, piece, monkeypatch):
    lengths, decode = [], tokenizer.decode
    token_ids = ids_of(tokenizer, piece) * 2000
    monkeypatch.setattr(tokenizer, "decode", lambda ids: lengths.append(len(ids)) or decode(ids))
    assert asyncio.run(decode_all(tokenizer, [token_ids], "tokens"))[0].text == "\ufffd" * 2000
    assert sum(lengths) < 12 * 2000


@pytest.mark.parametrize("ending", [[], [b" the"]])
def test_a_long_run_of_byte_tokens_is_decoded_off_the_event_loop(ending, monkeypatch):
    tokenizer = Tokenizer({"tokenizer.json": trained_tokenizer("llama2").to_str().encode()})
    token_ids = ids_of(tokenizer, b"\xc3", b"\xa9") * INLINE_TOKENS + ids_of(tokenizer, *ending)
    threads, decode = set(), tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: threads.add(threading.current_thread()) or decode(ids))
    (decoded,) = asyncio.run(decode_all(tokenizer, [token_ids], "tokens"))
    assert decoded.text == tokenizer.backend.decode(token_ids, skip_special_tokens=False)
    assert threads
    assert threading.current_thread() not in threads


def test_tokens_that_decode_to_too_much_are_refused(tokenizer, monkeypatch):
    monkeypatch.setattr(detokenizer_module, "MAX_DECODED_CHARS", 1000)
    token_ids = tokenizer.backend.encode("the " * 100).ids
    assert len(asyncio.run(decode_all(tokenizer, [token_ids] * 2, "tokens"))) == 2
    for token_lists in ([token_ids * 3], [token_ids] * 3):
        with pytest.raises(InvalidRequestError, match="tokens decodes to more than 1000 characters"):
            asyncio.run(decode_all(tokenizer, token_lists, "tokens"))


def test_exactly_the_longest_start_of_a_stop_string_is_held():
    for seed in range(300):
        rng = random.Random(seed)
        strings = tuple("".join(rng.choices("ab", k=rng.randint(1, 9))) for _ in range(3))
        matcher, text, shown = StopMatcher(strings, keep_match=True), "", ""
        for _ in range(20):
            piece, may_stop = "".join(rng.choices("ab", k=rng.randint(0, 3))), rng.random() < 0.3
            ends = range(len(text) + 1, len(text + piece) + 1) if may_stop else ()
            text += piece
            shown += matcher.push(piece, may_stop)
            if found := [end for end in ends if text[:end].endswith(strings)]:
                assert (shown, matcher.match in strings) == (text[: found[0]], True)
                break
            held = max(size for each in strings for size in range(len(each)) if text.endswith(each[:size]))
            assert (shown, matcher.match) == (text[: len(text) - held], None)


def test_a_held_prefix_is_not_searched_again_for_each_token():
    num_tries = 0

    class Counted(str):
        def startswith(self, prefix):
            nonlocal num_tries
            num_tries += 1
            return super().startswith(prefix)

    strings = ["a" * 1023 + "!", *(f"a{number}".ljust(1024, "b") for number in range(stops.MAX_STOP_STRINGS - 1))]
    matcher = StopMatcher(tuple(map(Counted, strings)), keep_match=False)
    assert "".join(matcher.push("a") for _ in range(1100)) == "a" * 77
    assert num_tries <= 2 * len(strings) * 1100


def parse(text, size, format=markup.HERMES):
    parser = ReplyParser(ReplyLayout("possible", format, {"f": {}}))
    parts = [part for start in range(0, len(text), size) for part in parser.push(text[start : start + size], False)]
    return join_parts(parts + parser.push("", is_last=True))


@pytest.mark.parametrize(
    ("head", "unit"),
    [
        ("a", " "),
        ("<think>a", "\n"),
        ("", "<tool_call>"),
        ("", '<tool_call>{"a": ['),
        ("", '{"a": [<tool_call>'),
        ("<tool_call>", "name"),
        ('<tool_call>{"name": "f", "arguments": {"a": "', "\n"),
    ],
)
def test_no_text_is_read_over_and_over(head, unit, monkeypatch):
    """Doubling a reply may little more than double the characters that are looked at."""
    lengths, between = [], reader.Reader.between

    def counted(self, start, end):
        lengths.append(len(text := between(self, start, end)))
        return text

    monkeypatch.setattr(reader.Reader, "between", counted)
    totals = []
    for num_chars in (MAX_REREAD_CHARS // 2, MAX_REREAD_CHARS):
        lengths.clear()
        text = head + unit * (num_chars // len(unit))
        parts = parse(text, 16, markup.GENERIC)
        totals.append(sum(lengths))
        assert parts == parse(text, len(text), markup.GENERIC)
        assert text.endswith(parts[-1].text)
    assert totals[1] < 2.5 * totals[0]


def test_a_call_is_found_after_a_long_one_that_failed():
    failed = '<tool_call>{"a": "' + "b" * 2 * MAX_REREAD_CHARS + '"}'
    assert parse(failed + CALL, 50) == [("content", failed), ("call", "f"), ("arguments", "{}")]
