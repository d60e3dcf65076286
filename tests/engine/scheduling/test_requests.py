"""Wherever a request has come to, and however it ends, it ends once and leaves nothing behind."""

from concurrent.futures import Future
from unittest import mock

import pytest
from msgspec.structs import replace

from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import Abort, Migrate, PrepRecv, ReleaseKv, RemoteSend, StartGenerate
from tests.support.engines import Collector, request
from tests.support.fake_model import audit_blocks, fake_engine
from tests.support.network import Network

SUBJECT = request("r", range(1, 42), n=2, max_tokens=30, seed=1, ignore_eos=True)
STRUCTURED = replace(SUBJECT, sampling=replace(SUBJECT.sampling, grammar="any"))


class Stage:
    """An engine, with a method to bring the request "r" to each stage of its life, and a peer to hand off with."""

    def __init__(self):
        self.network = Network()
        self.grammar = Future()
        grammars = mock.Mock(compile=lambda text: self.grammar)
        self.engine, self.runner = fake_engine(self.network, "engine", grammars=grammars)
        self.peer, _ = fake_engine(self.network, "peer")
        self.engine.on_outputs = self.seen = Collector()
        self.peer.on_outputs = self.peer_seen = Collector()

    def exported_ticket(self):
        self.peer.add(replace(SUBJECT, export_kv=True))
        while self.peer.step():
            pass
        return self.peer_seen.tickets["r"]

    def compiling(self):
        self.engine.handle(replace(STRUCTURED, kv_ticket=self.exported_ticket()), "client")

    def queued(self):
        self.engine.handle(SUBJECT, "client")

    def decoding(self):
        self.queued()
        self.run(4)

    def importing(self):
        self.engine.handle(replace(SUBJECT, kv_ticket=self.exported_ticket()), "client")

    def reserved(self):
        self.engine.handle(PrepRecv(SUBJECT, -1), "client")

    def exporting(self):
        self.engine.handle(replace(SUBJECT, export_kv=True), "client")
        self.run(1)

    def exported(self):
        self.exporting()
        self.run(3)

    def sent_but_not_received(self):
        self.peer.add(PrepRecv(SUBJECT, -1))
        self.engine.handle(RemoteSend(SUBJECT, 0, -1, self.peer_seen.reservations["r"].ticket), "client")
        self.run(3)

    def run(self, num_steps):
        for _ in range(num_steps):
            self.engine.step()

    def finish_reasons(self):
        return [answer.finish_reason for answer in self.seen.answers.values()]

    def check_nothing_is_left(self):
        for name in ["peer", "engine"] * 3:
            self.network.deliver(name)
        assert self.engine.is_empty()
        assert not self.engine.clients
        for each in (self.engine, self.peer):
            audit_blocks(each)
            assert (each.metrics().held_blocks, each.metrics().waiting) == (0, 0)
        assert self.engine.metrics().leases == 0


WAITING = ["compiling", "importing", "reserved", "exporting", "sent_but_not_received"]
STAGES = ["queued", "decoding", "exported", *WAITING]
ABORTS = {
    "by id": lambda engine: engine.handle(Abort("r")),
    "with its client": lambda engine: engine.abort_client("client"),
    "with all others": lambda engine: engine.abort_all(),
}


def reach(name):
    stage = Stage()
    getattr(stage, name)()
    assert stage.engine.is_open("r")
    assert list(stage.engine.clients) == ["client"]
    return stage


@pytest.mark.parametrize("name", STAGES)
@pytest.mark.parametrize("abort", ABORTS)
def test_an_abort_ends_every_choice_once(name, abort):
    stage = reach(name)
    for _ in range(2):
        ABORTS[abort](stage.engine)
    assert stage.finish_reasons() == ["abort"] * (1 if name == "sent_but_not_received" else 2)
    stage.check_nothing_is_left()


@pytest.mark.parametrize("name", STAGES)
def test_one_choice_is_aborted_alone_unless_its_request_is_waiting(name):
    stage = reach(name)
    stage.engine.handle(Abort("r", 1))
    assert stage.engine.is_open("r") == (name not in WAITING)
    if name not in WAITING:
        assert [key for key, answer in stage.seen.answers.items() if answer.finish_reason] == [("r", 1)]
    stage.engine.handle(Abort("r"))
    assert set(stage.finish_reasons()) == {"abort"}
    stage.check_nothing_is_left()


@pytest.mark.parametrize("name", STAGES)
def test_a_migration_has_tickets_only_for_running_choices_and_an_abort_releases_them(name):
    stage = reach(name)
    stage.engine.handle(Migrate("r"))
    stage.run(1)
    failure = stage.seen.failures["r"]
    has_run = name in ("decoding", "exported")
    assert (failure.kind, list(failure.tickets)) == ("moved", [0, 1] if has_run else [])
    assert not stage.engine.is_open("r")
    assert stage.engine.is_empty() != has_run
    stage.engine.handle(Abort("r"))
    stage.check_nothing_is_left()


@pytest.mark.parametrize("name", ["decoding", "exporting", "exported"])
def test_a_rows_error_ends_all_choices_and_releases_their_export(name):
    stage = reach(name)
    stage.runner.poisoned.add("r")
    stage.run(1)
    assert stage.seen.failures["r"].kind == "failed"
    stage.check_nothing_is_left()


def test_a_grammar_that_does_not_compile_is_refused_and_its_ticket_given_back():
    stage = reach("compiling")
    assert (stage.engine.metrics().waiting, stage.peer.metrics().leases) == (1, 1)
    stage.grammar.set_exception(InvalidRequestError("no such rule", "grammar"))
    stage.run(1)
    assert stage.seen.failures["r"].param == "grammar"
    stage.check_nothing_is_left()


def test_a_request_that_is_refused_as_it_starts_leaves_its_id_free():
    stage = Stage()
    stage.engine.handle(replace(SUBJECT, kv_ticket="not a ticket"), "client")
    assert stage.seen.failures["r"].kind == "invalid"
    stage.check_nothing_is_left()


def test_refusing_a_second_request_with_an_id_leaves_the_first_and_its_lease_alone():
    stage = reach("exported")
    stage.engine.handle(SUBJECT, "client")
    assert "still open" in stage.seen.failures["r"].message
    assert stage.engine.is_open("r")
    assert stage.engine.metrics().leases == 1


@pytest.mark.parametrize(("name", "begin", "kind"), [("reserved", 99, "invalid"), ("compiling", -1, "not_found")])
def test_a_start_that_cannot_be_followed_fails_its_request(name, begin, kind):
    stage = reach(name)
    stage.engine.handle(StartGenerate("r", begin))
    assert (stage.seen.failures["r"].kind, stage.finish_reasons()) == (kind, [])
    stage.check_nothing_is_left()


def test_of_the_messages_about_nothing_only_a_start_is_answered():
    stage = Stage()
    for message in (Abort("a"), Migrate("b"), ReleaseKv("c"), StartGenerate("d", 0)):
        stage.engine.handle(message)
    stage.run(1)
    assert {id: failure.kind for id, failure in stage.seen.failures.items()} == {"d": "not_found"}
    stage.check_nothing_is_left()
