"""Drives an engine in the test's own process."""

import random
from collections import defaultdict
from dataclasses import dataclass, field

from ekiden_engine.config import EngineConfig
from ekiden_engine.startup import create_engine
from ekiden_transport.protocol.messages import EngineInfo, SamplingParams, Submit
from tests.support.network import Network


@dataclass
class Answer:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish_reason: str | None = None
    embedding: bytes | None = None


class Collector:
    """An output callback that joins each choice's outputs, and checks that none follows its end."""

    def __init__(self):
        self.answers = defaultdict(Answer)
        self.failures = {}
        self.reservations = {}
        self.tickets = {}
        self.started = []

    def __call__(self, outputs):
        self.started += outputs.started
        for reservation in outputs.reservations:
            assert self.reservations.setdefault(reservation.request_id, reservation) is reservation
        for output in outputs.tokens:
            answer = self.answers[output.request_id, output.choice]
            assert answer.finish_reason is None
            assert output.request_id not in self.failures
            if output.kv_ticket:
                self.tickets[output.request_id] = output.kv_ticket
            answer.token_ids += output.token_ids
            answer.logprobs += output.logprobs or []
            answer.prompt_logprobs += output.prompt_logprobs or []
            answer.finish_reason, answer.embedding = output.finish_reason, output.embedding
        for failure in outputs.failures:
            assert failure.request_id not in self.failures
            self.failures[failure.request_id] = failure


def make_engine(folder, ops=None, peers=None, **options):
    return create_engine(
        EngineConfig(model=str(folder), **{"kv_tokens": 16384} | options),
        folder,
        peers or Network().peers("alone"),
        ops,
    )


def make_info(**options):
    fields = {
        "model": "fake",
        "backend": "fake",
        "threads": 1,
        "vocab_size": 50,
        "max_model_len": 200,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 32,
        "max_num_queued_reqs": 1000,
        "block_size": 4,
        "kv_tokens": 400,
        "enable_prefix_caching": True,
        "eos_token_ids": (0,),
        "generation_defaults": SamplingParams(),
        "fingerprint": {"weights": "fake"},
        "kv_lease_timeout_s": 30,
        "pid": 0,
    }
    return EngineInfo(**fields | options)


def request(request_id, prompt, priority=0, cache_salt=None, **sampling):
    return Submit(request_id, list(prompt), SamplingParams(**sampling), priority, cache_salt)


def random_tokens(seed, count, vocab_size=300):
    return random.Random(seed).choices(range(3, vocab_size), k=count)


def run(engine, *requests):
    """The answers by (request id, choice)."""
    engine.on_outputs = collector = Collector()
    for each in requests:
        engine.add(each)
    while not engine.is_empty():
        engine.step()
    assert not collector.failures
    assert engine.metrics().held_blocks == 0
    return dict(collector.answers)


def answer(engine, prompt, **sampling):
    return run(engine, request("only", prompt, **sampling))["only", 0]
