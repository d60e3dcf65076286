"""The memory that grammars take, in a helper process and in the cache."""

import asyncio

import pytest

from ekiden_frontend.budget import Account, Budget
from ekiden_frontend.helpers.pool import HelperPool
from ekiden_frontend.structured import checker as checker_module
from ekiden_frontend.structured.checker import GrammarChecker
from ekiden_frontend.structured.constraint import Constraint, StructuredOutputs
from ekiden_transport.errors import InvalidRequestError
from tests.support.engines import make_info
from tests.support.small_tokenizers import trained_tokenizer


@pytest.fixture(scope="module")
def checker():
    backend = trained_tokenizer("llama3")
    info = make_info(vocab_size=backend.get_vocab_size(), eos_token_ids=(1,), max_num_seqs=256)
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


def bytes_charged(checker, grammar, num_choices):
    account = Account(Budget())
    with account.as_current():
        asyncio.run(checker.grammar_for(Constraint("grammar", StructuredOutputs(grammar=grammar)), num_choices))
    return account.num_bytes


def test_a_short_grammar_with_large_copies_is_charged_for_them_and_refused_for_many_choices(checker):
    grammar = 'start: "a"~10000'
    assert bytes_charged(checker, grammar, 4) > 4 << 20
    with pytest.raises(InvalidRequestError, match=r"grammar is too complex for prompts \* n = 255: .* is 200 MiB"):
        bytes_charged(checker, grammar, 255)


def test_only_the_choices_that_can_run_at_once_have_copies(checker):
    grammar = 'start: "yes" | "no"'
    assert bytes_charged(checker, grammar, 2048) == bytes_charged(checker, grammar, 256) < 8 << 20
