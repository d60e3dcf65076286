"""The memory that grammars take, in a helper process and in the cache."""

import asyncio

import pytest

from ekiden_frontend.helpers.pool import HelperPool
from ekiden_frontend.structured import checker as checker_module
from ekiden_frontend.structured.checker import GrammarChecker
from ekiden_frontend.structured.constraint import Constraint, StructuredOutputs
from tests.support.engines import make_info
from tests.support.small_tokenizers import trained_tokenizer


@pytest.fixture(scope="module")
def checker():
    backend = trained_tokenizer("llama3")
    info = make_info(vocab_size=backend.get_vocab_size(), eos_token_ids=(1,))
    checker = GrammarChecker({"tokenizer.json": backend.to_str().encode()}, info)
    yield checker
    asyncio.run(checker.close())


def test_the_cache_is_bounded_in_bytes_and_requests_share_a_check(checker, monkeypatch):
    asked, ask = [], HelperPool.ask
    monkeypatch.setattr(HelperPool, "ask", lambda pool, message: asked.append(message) or ask(pool, message))
    monkeypatch.setattr(checker_module, "_CACHED_BYTES", 2500)

    async def count_checks(letters):
        asked.clear()
        constraints = [Constraint("regex", StructuredOutputs(regex=each * 1000)) for each in letters]
        await asyncio.gather(*map(checker.grammar_for, constraints))
        return len(asked)

    async def count_all():
        return [await count_checks(letters) for letters in ("aaa", "b", "a", "c", "a", "b")]

    assert asyncio.run(count_all()) == [1, 1, 0, 1, 0, 1]


def test_a_long_list_of_choices_fits(checker):
    choices = [f"label {index}" for index in range(10_000)]
    assert "label 9999" in asyncio.run(checker.grammar_for(Constraint("choice", StructuredOutputs(choice=choices))))
