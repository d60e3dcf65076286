"""The real fleet, supervisor and routers over engines in this process, on a clock that only the simulation moves."""

import asyncio
import contextlib

from ekiden_frontend.fleet.fleet import Fleet
from ekiden_frontend.fleet.supervisor import EngineSource, supervise
from ekiden_frontend.generation.outputs import TextOptions, TextStream, join_outputs
from ekiden_frontend.router.policies import MODES
from ekiden_transport.client.streams import EngineClient
from ekiden_transport.protocol.messages import Outputs
from tests.support.engines import Answer
from tests.support.fake_model import audit_blocks, fake_engine
from tests.support.network import Network

STEP_S = 0.02
STALL_TIMEOUT_S = 1
_POISON = 49


def poison(num_tokens):
    """A prompt that kills any engine which computes it with this many generated tokens, or more."""
    return [_POISON] * 8 + [num_tokens, 1]


class CrashError(BaseException):
    pass


class LocalClient(EngineClient):
    """An engine and the connection to it. With `splits_outputs`, a death can fall between any two outputs."""

    reset = reset_prefix_cache = debug = None

    def __init__(self, simulation, splits_outputs=False, **options):
        super().__init__()
        self.is_frozen = False
        self.dies_after_outputs = None
        self._splits_outputs = splits_outputs
        self._simulation = simulation
        self._inbox = []
        self.start_engine(**options)

    async def metrics(self):
        if self.is_frozen:
            await self.closed.wait()
        return self.engine.metrics()

    def start_engine(self, **options):
        """Put a new engine behind the connection. Like a refill, that leaves no KV and no lease."""
        self.name = str(len(self._simulation.network.engines))
        self.engine, self.runner = fake_engine(self._simulation.network, self.name, **options)
        self.info = self.engine.info
        self.engine.on_outputs = self._deliver_singly if self._splits_outputs else self._deliver
        self._forward, self.runner.forward = self.runner.forward, self._forward_unless_poisoned

    def step(self):
        if self.is_frozen or self.closed.is_set():
            return
        messages, self._inbox = self._inbox, []
        try:
            self._simulation.network.deliver(self.name)
            for message in messages:
                self.engine.handle(message)
            self.engine.step()
            self._deliver(Outputs())
        except CrashError:
            self.close("it has crashed")
        else:
            audit_blocks(self.engine)

    def _forward_unless_poisoned(self, plan, pause):
        self._simulation.steps.append([row.sequence.request.request_id.partition("#")[0] for row in plan.rows])
        for row in plan.rows:
            prompt = list(row.sequence.token_ids[:9])
            if prompt[:8] == [_POISON] * 8 and row.sequence.num_generated >= prompt[8]:
                raise CrashError
        return self._forward(plan, pause)

    def _deliver_singly(self, outputs):
        self._deliver(Outputs(started=outputs.started, reservations=outputs.reservations, scores=outputs.scores))
        for output in outputs.tokens:
            if self.dies_after_outputs == 0:
                raise CrashError
            if self.dies_after_outputs is not None:
                self.dies_after_outputs -= 1
            self._deliver(Outputs([output]))
        self._deliver(Outputs(failures=outputs.failures))

    def _send(self, message):
        self._inbox.append(message)

    def _disconnect(self, reason):
        self._simulation.num_deaths += 1


async def _called(function, *arguments):
    return function(*arguments)


class _Source(EngineSource):
    name, is_ours = "the engine", True

    def __init__(self, simulation, options):
        self._simulation, self._options = simulation, options

    async def connect(self, note_start):
        note_start(0)
        await asyncio.sleep(self._simulation.start_s)
        return self._simulation.client_type(self._simulation, **self._options)


class Simulation:
    """`engines` has each engine's role and options. `steps` records the requests in each step of any engine."""

    client_type = LocalClient

    def __init__(self, engines, mode="round-robin", start_s=0.2):
        self.network = Network()
        self.engines, self.mode, self.start_s = engines, MODES.get(mode, mode), start_s
        self.steps = []
        self.num_deaths = 0
        self.fleet = None

    def run(self, requests, meddle=lambda simulation: None, arrivals_s=None):
        """Each request's answers by choice, or its error. `meddle` is called after every step."""
        network = self.network

        class Loop(asyncio.SelectorEventLoop):
            def time(self):
                return network.now_s

            def run_in_executor(self, executor, function, *arguments):
                """A thread would finish at no particular step."""
                return self.create_task(_called(function, *arguments))

        with asyncio.Runner(loop_factory=Loop) as runner:
            runner.get_loop().set_exception_handler(lambda _, context: errors.append(context))
            errors = []
            results = runner.run(self._run(requests, meddle, arrivals_s or [0] * len(requests)))
        assert not errors
        return results

    async def operate(self):
        """What an operator does to the fleet meanwhile."""

    async def _run(self, requests, meddle, arrivals_s):
        clients = [self.client_type(self, **options) for _, options in self.engines]
        fleet = self.fleet = Fleet(clients, [role for role, _ in self.engines], self.mode, 0)
        operating = asyncio.create_task(self.operate())
        supervising = asyncio.gather(
            *(
                supervise(member, fleet, _Source(self, options), STALL_TIMEOUT_S)
                for member, (_, options) in zip(fleet.members, self.engines, strict=True)
            )
        )
        reading = asyncio.gather(*map(self._read, requests, arrivals_s), return_exceptions=True)
        while not (reading.done() and operating.done() and all(self._is_at_rest(member) for member in fleet.members)):
            assert self.network.now_s < 400, "the fleet is stuck"
            assert not supervising.done(), supervising.result()
            self.network.now_s += STEP_S
            for _ in range(4):
                await asyncio.sleep(0)
            for member in fleet.members:
                member.client.step()
            if not reading.done():
                meddle(self)
        operating.result()
        supervising.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await supervising
        assert not fleet.members.running_attempts
        assert not any(member.num_in_flight or member.is_isolated for member in fleet.members)
        assert not any(member.client.engine.metrics().held_blocks for member in fleet.members)
        return reading.result()

    @staticmethod
    def _is_at_rest(member):
        client = member.client
        return client.is_reachable and not (client.is_frozen or client._inbox) and client.engine.is_empty()

    async def _read(self, request, arrival_s):
        await asyncio.sleep(arrival_s)
        with contextlib.closing(TextStream(self.fleet.start(request, []), None, TextOptions())) as stream:
            outputs = join_outputs([output async for output in stream])
        return [Answer(each.token_ids, [], each.prompt_logprobs or [], each.finish_reason) for each in outputs]
