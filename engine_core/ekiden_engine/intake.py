"""The way into an engine: checks each new request, lets it wait for what it needs, and then starts it."""

import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from ekiden_engine.grammar import CompiledGrammar, Grammars
from ekiden_engine.handoff.handoffs import Handoffs
from ekiden_engine.scheduling.held_request import hold
from ekiden_engine.scheduling.requests import OpenRequest, RequestTable
from ekiden_transport.errors import EkidenError, InvalidRequestError, NotFoundError, OtherWeightsError
from ekiden_transport.protocol.messages import (
    EngineInfo,
    Failure,
    Opening,
    Outputs,
    PrepRecv,
    RemoteSend,
    Submit,
    opened_request,
    with_request,
)
from ekiden_transport.protocol.validation import accept_request, check_queue_room

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _GrammarWait:
    """A request's wait for its grammar, which another thread is compiling."""

    opened: OpenRequest
    message: Opening
    grammar: Future[CompiledGrammar]
    on_cancel: Callable[["_GrammarWait"], None]

    def cancel(self) -> None:
        self.on_cancel(self)


class Intake:
    """Opens requests in the table. Each is started once it has no waits: in the scheduler, or as a handoff."""

    def __init__(
        self,
        info: EngineInfo,
        requests: RequestTable,
        handoffs: Handoffs,
        grammars: Grammars | None,
        has_adapter: Callable[[str], bool],
    ) -> None:
        self.info = info
        self._has_adapter = has_adapter
        self._requests = requests
        self._handoffs = handoffs
        self._grammars = grammars
        self._waits: list[_GrammarWait] = []

    @property
    def num_waiting(self) -> int:
        """How many requests are open, but not yet started."""
        return len(self._waits)

    def add(self, message: Opening, client: str) -> None:
        """Open a request, or raise and leave no trace of it."""
        request = accept_request(opened_request(message), self.info)
        if request.weights not in (None, self.info.weights):
            raise OtherWeightsError(
                f"the request is for the weights {request.weights}, and the engine has {self.info.weights}"
            )
        if request.adapter is not None and not self._has_adapter(request.adapter):
            raise NotFoundError(f"the engine has not loaded the adapter {request.adapter}", "adapter")
        if request.request_id in self._requests:
            raise InvalidRequestError("request_id belongs to a request that is still open", "request_id")
        check_queue_room(len(self._requests), 1, self.info.max_num_queued_reqs)
        opened = self._requests.open(hold(request, self.info), client)
        message = with_request(message, opened.request)
        try:
            self._wait_for_grammar(opened, message)
            if not opened.waits:
                self._start(opened, message)
        except Exception:
            self._requests.end(opened, Outputs())  # The exception is its only answer.
            raise

    def add_or_refuse(self, message: Opening, client: str) -> None:
        """`add`, with any error reported as the request's failure."""
        try:
            self.add(message, client)
        except Exception as error:
            self._requests.report(self._refusal(opened_request(message), error))

    def start_ready(self) -> None:
        """Start the requests whose grammars have been compiled."""
        for wait in [each for each in self._waits if each.grammar.done()]:
            opened = wait.opened
            self._forget(wait)
            refusal = wait.grammar.exception()
            if isinstance(refusal, Exception):  # It is cached, so a raise would keep this request in its traceback.
                self._requests.end(opened, self._refusal(opened.request, refusal))
                continue
            try:
                opened.grammar = wait.grammar.result()
                self._start(opened, wait.message)
            except Exception as error:
                self._requests.end(opened, self._refusal(opened.request, error))

    def _wait_for_grammar(self, opened: OpenRequest, message: Opening) -> None:
        grammar = opened.request.sampling.grammar
        if grammar is None or isinstance(message, RemoteSend):  # A sender draws no token.
            return
        if self._grammars is None:
            raise InvalidRequestError("structured output needs a tokenizer, and this engine has none", "grammar")
        wait = _GrammarWait(opened, message, self._grammars.compile(grammar), self._cancel)
        self._waits.append(wait)
        opened.waits.append(wait)

    def _start(self, opened: OpenRequest, message: Opening) -> None:
        if isinstance(message, PrepRecv):
            self._handoffs.prep_recv(opened, message.end)
        elif isinstance(message, RemoteSend):
            self._handoffs.remote_send(opened, message.begin, message.end, message.ticket)
        elif message.kv_ticket is not None:
            self._handoffs.import_kv(opened, message.kv_ticket)
        elif message.export_kv:
            self._handoffs.export_kv(opened)
        else:
            self._requests.schedule(opened)

    def _refusal(self, request: Submit, error: Exception) -> Outputs:
        """The last outputs of a request that will not start. Any KV that is held for it elsewhere is released."""
        if not isinstance(error, EkidenError):
            logger.error("Could not add request %r", request.request_id, exc_info=error)
        self._release_unused_ticket(request)
        return Outputs(failures=[Failure.from_error(request.request_id, error)])

    def _cancel(self, wait: _GrammarWait) -> None:
        self._forget(wait)
        if not any(each.grammar is wait.grammar for each in self._waits):
            wait.grammar.cancel()  # Or else aborted requests could queue any number of grammars.
        self._release_unused_ticket(wait.opened.request)

    def _forget(self, wait: _GrammarWait) -> None:
        self._waits.remove(wait)
        wait.opened.waits.remove(wait)

    def _release_unused_ticket(self, request: Submit) -> None:
        """A request that will never start may have brought a ticket, to KV that another engine is holding for it."""
        if request.kv_ticket is not None:
            with contextlib.suppress(InvalidRequestError):
                self._handoffs.release_kv(request.kv_ticket)
