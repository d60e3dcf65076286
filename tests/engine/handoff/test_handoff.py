"""Two engines on the in-memory network, one step at a time."""

import dataclasses
import random

import pytest
from msgspec.structs import replace

from ekiden_engine.handoff import reservation
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.kv.pool import digest_blocks
from ekiden_transport.kv.tcp import TcpLink
from ekiden_transport.protocol.messages import PrepRecv, RemoteSend
from tests.support.engines import Collector, make_engine, random_tokens, request, run
from tests.support.fake_model import expected_answer, fake_engine
from tests.support.models import save_random_model
from tests.support.network import Network

SUBJECT = request("r", range(1, 42), max_tokens=6, seed=1, ignore_eos=True)


class Pair:
    def __init__(self, make=lambda network, name, **options: fake_engine(network, name, **options)[0], **options):
        self.network = Network()
        self.prefill, self.decode = (make(self.network, name, **options) for name in "pd")
        self.network.engines = {"p": self.prefill, "d": self.decode}
        self.prefill.on_outputs, self.decode.on_outputs = self.sent, self.seen = Collector(), Collector()

    def exchange(self, names="pd"):
        for _ in range(50):
            for name in names:
                self.network.deliver(name)

    def settle(self):
        self.exchange()
        while self.prefill.step() | self.decode.step():
            self.exchange()

    def pass_time(self, seconds, names="pd"):
        for _ in range(seconds):
            self.network.now_s += 1
            self.exchange(names)

    def send(self, subject=SUBJECT, end=-1):
        self.decode.add(PrepRecv(subject, end))
        self.prefill.add(RemoteSend(subject, 0, end, self.seen.reservations.pop(subject.request_id).ticket))

    def export(self):
        self.prefill.add(replace(SUBJECT, export_kv=True))
        self.settle()
        return replace(SUBJECT, kv_ticket=self.sent.tickets["r"])

    def start(self, begin=-1):
        self.decode.handoffs.start_generate("r", begin)
        self.settle()
        return self.seen.answers.pop(("r", 0))

    def held_blocks(self):
        return self.prefill.metrics().held_blocks, self.decode.metrics().held_blocks


def test_real_kv_moves_while_the_sender_computes_and_every_split_gives_the_same_bits(smollm_folder):
    def make(network, name):
        return make_engine(
            smollm_folder, peers=network.peers(name), max_num_batched_tokens=24, enable_prefix_caching=False
        )

    pair, subject = Pair(make), request("r", random_tokens(0, 70), max_tokens=5, seed=2, logprobs=2, ignore_eos=True)
    expected = run(make_engine(smollm_folder), subject)["r", 0]
    for end in (69, 64, 49, 33):
        pair.decode.reset()
        pair.prefill.reset()
        pair.sent.answers.clear()
        pair.send(subject, end)
        pair.prefill.step()
        pair.exchange()
        assert (pair.prefill.metrics().prefill_tokens, pair.decode.metrics().handoff_tokens) == (24, 16)
        pair.settle()
        assert pair.start(end) == expected
        assert (pair.prefill.metrics().prefill_tokens, pair.decode.metrics().prefill_tokens) == (end, 70 - end)


def test_the_receiver_decodes_its_other_requests_during_a_transfer():
    pair = Pair(max_num_batched_tokens=4)
    pair.decode.add(request("chat", [1], max_tokens=99, ignore_eos=True))
    pair.decode.step()
    pair.send()
    for count in range(1, 9):
        pair.prefill.step()
        pair.exchange()
        pair.decode.step()
        assert (len(pair.seen.answers["chat", 0].token_ids), pair.decode.metrics().handoff_tokens) == (
            1 + count,
            4 * count,
        )


def test_only_what_the_receiver_lacks_is_sent_even_from_the_senders_cache():
    pair = Pair()
    run(pair.prefill, replace(SUBJECT, request_id="warm"))
    run(pair.decode, request("warm", range(1, 18), max_tokens=1))
    pair.prefill.on_outputs, pair.decode.on_outputs = pair.sent, pair.seen
    pair.send()
    pair.settle()
    assert pair.start() == expected_answer(SUBJECT, 0, pair.decode.info)
    assert (pair.decode.metrics().handoff_tokens, pair.decode.metrics().handoff_bytes) == (24, {"shm": 24 * 8})


def test_reserved_blocks_are_not_published_before_their_kv():
    pair = Pair()
    pair.decode.add(PrepRecv(replace(SUBJECT, request_id="empty"), -1))
    pair.decode.add(SUBJECT)
    pair.settle()
    assert pair.seen.answers["r", 0] == expected_answer(SUBJECT, 0, pair.decode.info)
    assert pair.decode.metrics().prefix_cache_hits == 0


def test_a_copy_is_discarded_if_its_lease_lapsed_meanwhile():
    pair = Pair(enable_prefix_caching=False)
    pair.send()
    pair.prefill.step()
    pair.pass_time(12, "p")
    pair.prefill.add(request("overwrites", [9] * 60, max_tokens=1))
    pair.prefill.step()
    pair.network.in_flight = [each for each in pair.network.in_flight if b"Close" not in bytes(each[3][1])]
    pair.settle()
    assert pair.decode.metrics().handoff_bytes["shm"] > 0
    assert pair.start() == expected_answer(SUBJECT, 0, pair.decode.info)
    assert (pair.decode.metrics().handoff_tokens, pair.decode.metrics().handoff_fallbacks) == (0, 1)


@pytest.mark.parametrize("side", ["prefill", "decode"])
@pytest.mark.parametrize("num_steps", [0, 1, 2])
def test_an_abort_on_either_side_frees_both_without_a_deadline(side, num_steps):
    pair = Pair()
    pair.send()
    for _ in range(num_steps):
        pair.exchange()
        pair.prefill.step()
    getattr(pair, side).abort("r")
    pair.network.in_flight.reverse()  # The abort arrives first.
    pair.settle()
    assert pair.held_blocks() == (0, 0)


def test_a_reservation_expires_unless_a_sender_renews_it():
    pair = Pair()
    pair.send()
    pair.decode.add(PrepRecv(replace(SUBJECT, request_id="unclaimed"), -1))
    pair.pass_time(100)
    assert list(pair.seen.failures) == ["unclaimed"]
    pair.settle()
    assert pair.decode.metrics().handoffs == 1
    pair.pass_time(32)
    assert "expired" in pair.seen.failures["r"].message
    assert pair.held_blocks() == (0, 0)


def test_an_export_is_held_for_a_queued_receiver_and_otherwise_expires():
    pair = Pair(max_num_seqs=1)
    with_ticket = pair.export()
    pair.decode.add(request("ahead", [1], max_tokens=3, ignore_eos=True))
    pair.decode.add(with_ticket)
    pair.pass_time(100)
    pair.settle()
    assert (pair.decode.metrics().prefill_tokens, pair.held_blocks()) == (2, (0, 0))

    pair = Pair()
    with_ticket = pair.export()
    assert pair.held_blocks() == (10, 0)
    pair.pass_time(32)
    assert pair.held_blocks() == (0, 0)
    pair.decode.add(with_ticket)
    pair.settle()
    assert pair.seen.answers["r", 0] == expected_answer(SUBJECT, 0, pair.decode.info)
    assert pair.decode.metrics().handoff_fallbacks == 1


def test_engines_that_fill_up_waiting_for_each_other_go_on():
    pair = Pair(max_num_seqs=1)
    pair.prefill.add(PrepRecv(back := replace(SUBJECT, request_id="back"), -1))
    pair.send()
    pair.decode.add(RemoteSend(back, 0, -1, pair.sent.reservations["back"].ticket))
    pair.settle()
    assert pair.start() == expected_answer(SUBJECT, 0, pair.decode.info)
    assert ["gave up" in each.message for each in (pair.sent.failures | pair.seen.failures).values()] in (
        [True],
        [True] * 2,
    )
    assert pair.decode.is_empty()


def test_an_export_gives_way_to_its_own_request():
    pair = Pair(kv_tokens=44)
    pair.prefill.add(replace(request("r", range(1, 43), max_tokens=2, ignore_eos=True), export_kv=True))
    pair.settle()
    assert pair.sent.answers["r", 0].finish_reason == "length"


@pytest.mark.parametrize(("options", "field"), [({"seed": 1}, "weights"), ({"rms_norm_eps": 1e-3}, "model_config")])
def test_engines_with_different_fingerprints_refuse_to_pair(tiny_folder, tmp_path, options, field):
    folders = {"p": tiny_folder, "d": save_random_model(tmp_path, **options)}
    pair = Pair(lambda network, name: make_engine(folders[name], peers=network.peers(name)))
    with pytest.raises(InvalidRequestError, match=f"differ in {field} [^;]*$"):
        pair.send()


def test_sharding_does_not_change_the_fingerprint(tiny_folder, tmp_path):
    sharded = make_engine(save_random_model(tmp_path, shard_size="40KB"), threads=1, max_model_len=99)
    assert sharded.info.fingerprint == make_engine(tiny_folder).info.fingerprint


def spoil_link(engine, is_spoiled=lambda pull: True):
    """Its first link changes one byte of a pull."""
    context = engine.handoffs._context
    start = context.links[0].start

    def start_badly(pull):
        def on_done(has_arrived):
            context.pool.blocks[0, pull.target_block_ids[0], 0] ^= is_spoiled(pull)
            pull.on_done(has_arrived)

        start(dataclasses.replace(pull, on_done=on_done))

    context.links[0].start = start_badly


@pytest.mark.parametrize("seed", range(8))
def test_no_pull_is_adopted_from_a_bad_link_whatever_its_size_or_the_order_of_confirmations(seed):
    pair, lengths = Pair(link="tcp", enable_prefix_caching=False), (41, 3, 20, 41)
    pair.network.faults, pair.network._rng = (0, 0, 3), random.Random(seed)
    subjects = [request(str(i), range(1, 1 + size), max_tokens=3, seed=1) for i, size in enumerate(lengths)]
    spoil_link(pair.decode)
    for subject in subjects:
        pair.send(subject)
    for _ in range(12):
        pair.settle()
        pair.pass_time(1)
    for subject in subjects:
        pair.decode.handoffs.start_generate(subject.request_id, -1)
    pair.settle()
    assert pair.decode.metrics().handoff_bytes
    assert pair.decode.metrics().handoff_tokens == 0
    for subject in subjects:
        assert pair.seen.answers[subject.request_id, 0] == expected_answer(subject, 0, pair.decode.info)


def test_a_short_prompt_is_compared_and_handed_off_but_proves_nothing():
    pair = Pair()
    pair.send(replace(SUBJECT, prompt_token_ids=[1, 2, 3]))
    pair.settle()
    assert (pair.decode.metrics().handoff_tokens, pair.decode.handoffs._context.is_link_sound) == (2, {})


def test_one_senders_bad_bytes_do_not_cost_the_others_their_link():
    pair, is_first = Pair(link="tcp", enable_prefix_caching=False), iter([True])
    spoil_link(pair.decode, lambda pull: next(is_first, False))
    for num_handed_off in (0, 40):
        pair.send()
        pair.settle()
        pair.start()
        assert pair.decode.metrics().handoff_tokens == num_handed_off
        pair.prefill = fake_engine(pair.network, "p", link="tcp")[0]


def test_a_link_that_changes_one_byte_is_caught_and_the_next_one_is_used(caplog):
    pair = Pair(enable_prefix_caching=False)
    for name, engine in pair.network.engines.items():
        context = engine.handoffs._context
        context.links.append(TcpLink(context.pool, pair.network.peers(name).send))
    spoil_link(pair.decode)
    for num_handed_off, links in ((0, ["shm"]), (40, ["tcp"])):
        pair.decode.reset()
        pair.sent.failures.clear()
        pair.send()
        pair.settle()
        assert pair.start() == expected_answer(SUBJECT, 0, pair.decode.info)
        assert (pair.decode.metrics().handoff_tokens, list(pair.decode.metrics().handoff_bytes)) == (
            num_handed_off,
            links,
        )
    assert caplog.text.count("The KV link shm changed the bytes") == 1


def test_only_the_first_blocks_from_a_sender_are_compared(monkeypatch):
    pair, compared = Pair(enable_prefix_caching=False), []
    monkeypatch.setattr(
        reservation, "digest_blocks", lambda pool, ids: compared.append(ids) or digest_blocks(pool, ids)
    )
    for _ in range(2):
        pair.sent.answers.clear()
        pair.send()
        pair.settle()
        pair.start()
    assert (list(map(len, compared)), pair.decode.metrics().handoffs) == ([4], 2)
