"""How the texts to embed are truncated."""

import asyncio

import pytest

from ekiden_frontend.generation.embedding import embedding_requests
from ekiden_frontend.text import windows
from ekiden_frontend.text.tokenizer import Tokenizer
from tests.support.engines import make_info
from tests.support.small_tokenizers import TEXT, trained_tokenizer

INFO = make_info(vocab_size=1000, embedding_size=8, max_model_len=100_000, kv_tokens=100_000, eos_token_ids=(1,))


@pytest.fixture(params=["closed by the tokenizer", "closed with the end token"])
def tokens_of(request):
    tokenizer = Tokenizer({"tokenizer.json": trained_tokenizer("bert").to_str().encode()})
    if request.param == "closed with the end token":
        tokenizer.backend.post_processor = None

    def tokens_of(text, limit):
        return asyncio.run(embedding_requests("a", [text], limit, tokenizer, INFO))[0].prompt_token_ids

    return tokens_of


def test_truncation_keeps_the_closing_token(tokens_of):
    whole = tokens_of(TEXT[:50], None)
    assert whole[-1] == 1
    for limit in range(1, len(whole) + 3):
        assert tokens_of(TEXT[:50], limit) == [*whole[:-1][: limit - 1], 1]


def test_what_truncation_cuts_off_is_not_tokenized(tokens_of, monkeypatch):
    expected, pieces = tokens_of(TEXT[:1000], 10), []
    monkeypatch.setattr(windows, "check_text", lambda _, piece: pieces.append(piece))
    assert tokens_of(TEXT * 100, 10) == expected
    assert 0 < sum(map(len, pieces)) < 50_000
