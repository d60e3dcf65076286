"""The sampling options that can be as large as the vocabulary, in the compact form that each step needs."""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec
import numpy as np

from ekiden_engine.grammar import Mask
from ekiden_engine.rounding import round_up
from ekiden_transport.protocol.messages import SamplingParams


@dataclass(eq=False)
class Edits:
    """Changes to the logits of some distinct tokens."""

    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    values: "array[float]" = field(default_factory=lambda: array("f"))  # Each token's bias, repetition and penalty.


class BadWord(NamedTuple):
    """A token that may not follow some others."""

    start: bytes  # Those others, as int32.
    last: int


@dataclass(eq=False, frozen=True)
class TokenRules:
    """Which tokens a request favours, allows and forbids. They are kept once for all requests that have the same."""

    bias: Edits | None = None
    allowed: Mask | None = None
    bad_words: tuple[BadWord, ...] = ()  # Longest first.
    grammar: str | None = None


_NO_RULES = TokenRules()
_in_use: WeakValueDictionary[bytes, TokenRules] = WeakValueDictionary()


def share_rules(sampling: SamplingParams, vocab_size: int) -> TokenRules:
    """The rules of a valid sampling: the very object that another request has, if theirs are equal."""
    given = sampling.logit_bias, sampling.allowed_token_ids, sampling.bad_words_token_ids, sampling.grammar
    if given == ({}, None, (), None):
        return _NO_RULES
    name = hashlib.sha256(msgspec.msgpack.encode((given, vocab_size))).digest()
    rules = _in_use.get(name)
    if rules is None:
        rules = _in_use[name] = _make_rules(sampling, vocab_size)
    return rules


def _make_rules(sampling: SamplingParams, vocab_size: int) -> TokenRules:
    bias = allowed = None
    if sampling.logit_bias:
        bias = Edits(array("i", sampling.logit_bias), array("f", (0, 1, 0)) * len(sampling.logit_bias))
        bias.values[::3] = array("f", sampling.logit_bias.values())
    if sampling.allowed_token_ids is not None:
        bits = np.zeros(round_up(vocab_size, 32), np.bool_)
        bits[np.array(sampling.allowed_token_ids, np.int32)] = True
        allowed = np.packbits(bits, bitorder="little").view(np.int32)
    words = sorted(sampling.bad_words_token_ids, key=len, reverse=True)
    bad_words = tuple(BadWord(array("i", word[:-1]).tobytes(), word[-1]) for word in words)
    return TokenRules(bias, allowed, bad_words, sampling.grammar)
