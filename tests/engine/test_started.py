"""What an engine says about itself and about the requests that it starts, so that a frontend can recover from it."""

import random

import pytest
import zmq
from msgspec.structs import replace

from ekiden_engine.server import EngineServer
from ekiden_transport.kv.peers import PeerSockets
from ekiden_transport.net.sockets import listen
from ekiden_transport.protocol import codec
from ekiden_transport.protocol.messages import Outputs, PrepRecv, RemoteSend, StartGenerate
from tests.support.engines import Collector, make_engine, request
from tests.support.fake_model import fake_engine, random_request
from tests.support.network import KEYS, Network


@pytest.mark.parametrize("seed", range(30))
def test_each_request_is_reported_once_just_before_its_first_step(seed):
    rng = random.Random(seed)
    engine, runner = fake_engine(kv_tokens=56, max_num_seqs=4, runs_ahead=seed % 2, max_draft_len=seed % 3)
    reported = []
    engine.on_outputs = lambda outputs: reported.extend((each, len(runner.plans)) for each in outputs.started)
    for index in range(20):
        engine.add(random_request(rng, str(index), engine.info))
    while engine.step():
        if rng.random() < 0.2:
            engine.abort(str(rng.randrange(20)), 0)
    first_steps = {}
    for step, rows in enumerate(runner.plans):
        for request_id, _, _ in rows:
            first_steps.setdefault(request_id, step)
    assert reported == list(first_steps.items())


@pytest.mark.parametrize("output", [[], [5, 6]])
def test_each_end_of_a_handoff_starts_when_it_first_computes(output):
    network = Network()
    (sender, _), (receiver, _) = fake_engine(network, "p"), fake_engine(network, "d")
    sender.on_outputs, receiver.on_outputs = sent, seen = Collector(), Collector()
    subject = replace(request("r", range(1, 42), max_tokens=6, ignore_eos=True), output_token_ids=output)
    receiver.handle(PrepRecv(subject, -1))
    sender.handle(RemoteSend(subject, 0, -1, seen.reservations["r"].ticket))
    while not sender.is_empty():
        for name, engine in network.engines.items():
            engine.step()
            network.deliver(name)
    assert (sent.started, seen.started) == (["r"], [])
    receiver.handle(StartGenerate("r", -1))
    receiver.step()
    assert seen.started == ["r"]


def test_a_client_is_told_before_a_forward_pass_that_never_returns():
    engine, runner = fake_engine(max_num_seqs=1)

    def crash(plan, pause):
        raise SystemExit

    runner.forward = crash
    with (
        listen(None) as (router, address),
        PeerSockets(KEYS, {}) as peers,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as client,
    ):
        client.rcvtimeo = 30_000
        client.connect(address)
        for request_id in ("runs:1", "waits"):
            client.send_multipart(codec.encode(request(request_id, [1, 2])))
        with pytest.raises(SystemExit):
            EngineServer(engine, router, peers, {}, None, enable_debug=False).run()
        while (outputs := codec.decode_from_engine(client.recv_multipart())) == Outputs():
            pass
        assert outputs == Outputs(started=["runs:1"])


def test_an_engine_says_whether_it_has_a_tokenizer(tiny_folder, tiny_chat_folder):
    assert make_engine(tiny_chat_folder).info.has_tokenizer
    assert not make_engine(tiny_chat_folder, tokens_only=True).info.has_tokenizer
    assert not make_engine(tiny_folder).info.has_tokenizer
