"""The ZeroMQ shell around an engine. It reads messages between steps, and routes each output to its client."""

import logging
from collections import defaultdict
from typing import NoReturn, TypeVar

import zmq
from msgspec.structs import replace

from ekiden_engine.engine import Engine
from ekiden_transport import codec
from ekiden_transport.errors import EkidenError
from ekiden_transport.messages import (
    Abort,
    Failure,
    FromEngine,
    GetInfo,
    GetMetrics,
    GetTokenizer,
    Outputs,
    Reply,
    Reset,
    Submit,
    ToEngine,
    TokenizerFiles,
    TokenOutput,
)

logger = logging.getLogger(__name__)

_MESSAGES_PER_STEP = 4096  # A flood of messages must not stop the running requests.
_IDLE_POLL_MS = 1000  # A signal that lands on another thread does not interrupt the poll.

Routed = TypeVar("Routed", TokenOutput, Failure)


class EngineServer:
    """Each client has its own space of request ids: in the engine, they are prefixed with the client's identity."""

    def __init__(self, engine: Engine, router: zmq.Socket[bytes], tokenizer_files: dict[str, bytes]) -> None:
        self._engine = engine
        self._router = router
        self._tokenizer_files = TokenizerFiles(tokenizer_files)
        self._open_requests: dict[str, set[str]] = {}
        self._outboxes: defaultdict[str, Outputs] = defaultdict(Outputs)
        self._num_malformed = 0
        engine.on_outputs = self._sort_into_outboxes

    def run(self) -> NoReturn:
        while True:
            if self._engine.is_empty():
                self._router.poll(_IDLE_POLL_MS)
            self._read_messages()
            self._flush(list(self._outboxes))
            self._engine.step()
            # Clients with nothing new get an empty message, since a failed send is how a dead one is noticed.
            self._flush(list(self._outboxes.keys() | self._open_requests.keys()))

    def _read_messages(self) -> None:
        for _ in range(_MESSAGES_PER_STEP):
            try:
                identity, *frames = self._router.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return
            try:
                self._handle(identity.hex(), codec.decode_to_engine(frames))
            except codec.MalformedMessageError as error:
                self._drop(identity.hex(), error)

    def _handle(self, client: str, message: ToEngine) -> None:
        match message:
            case Submit():
                self._submit(client, message)
            case Abort(request_id, choice):
                self._engine.abort(f"{client}:{request_id}", choice)
            case GetInfo(call_id):
                self._send(client, Reply(call_id, self._engine.info))
            case GetMetrics(call_id):
                metrics = replace(self._engine.metrics(), malformed_messages=self._num_malformed)
                self._send(client, Reply(call_id, metrics))
            case GetTokenizer(call_id):
                self._send(client, Reply(call_id, self._tokenizer_files))
            case Reset(call_id):
                self._engine.reset()
                self._num_malformed = 0
                self._send(client, Reply(call_id))

    def _submit(self, client: str, request: Submit) -> None:
        engine_id = f"{client}:{request.request_id}"
        try:
            self._engine.add(replace(request, request_id=engine_id))
        except Exception as error:
            if not isinstance(error, EkidenError):
                logger.exception("Could not add request %r", request.request_id)
            self._outboxes[client].failures.append(Failure.from_error(request.request_id, error))
        else:
            self._open_requests.setdefault(client, set()).add(engine_id)

    def _drop(self, client: str, error: codec.MalformedMessageError) -> None:
        self._num_malformed += 1
        if self._num_malformed.bit_count() == 1:  # Ever more rarely, so that a flood cannot fill the log.
            logger.warning("Dropped malformed message number %d: %r", self._num_malformed, str(error)[:200])
        if isinstance(error, codec.VersionMismatchError):
            self._send(client, Outputs())  # Its version frame tells the client what is wrong.
        elif error.request_id is not None:
            self._outboxes[client].failures.append(Failure(error.request_id, "invalid", str(error)))

    def _sort_into_outboxes(self, outputs: Outputs) -> None:
        for output in outputs.tokens:
            outbox, output = self._route(output)
            outbox.tokens.append(output)
        for failure in outputs.failures:
            outbox, failure = self._route(failure)
            outbox.failures.append(failure)

    def _route(self, output: Routed) -> tuple[Outputs, Routed]:
        client, _, request_id = output.request_id.partition(":")
        if client in self._open_requests and not self._engine.is_open(output.request_id):
            self._open_requests[client].discard(output.request_id)
            if not self._open_requests[client]:
                del self._open_requests[client]
        return self._outboxes[client], replace(output, request_id=request_id)

    def _flush(self, clients: list[str]) -> None:
        for client in clients:
            self._send(client, self._outboxes.pop(client, Outputs()))

    def _send(self, client: str, message: FromEngine) -> None:
        try:
            self._router.send_multipart([bytes.fromhex(client), *codec.encode(message)], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):  # The client has gone, or is closing.
                raise
            for request_id in self._open_requests.pop(client, ()):
                self._engine.abort(request_id)
            self._outboxes.pop(client, None)
