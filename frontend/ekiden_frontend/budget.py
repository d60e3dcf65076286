"""One budget for the memory that clients can make a server hold.

The HTTP server opens an `Account` for each request, and closes it once the reply has been sent or the connection has
gone. Code that is about to hold memory in proportion to what a client sent charges that request, without knowing which
it is:

    budget.charge(len(pixels), "its images")        # Until the request ends, or until `release`.

    with budget.charged(width * height * 4, "decoding an image"):   # Only while the block runs.
        ...

Charge before allocating; a fair estimate will do. These calls work in the request's task, in the tasks that it starts,
and in `asyncio.to_thread`. Where there is no request, as in the client library, they do nothing.
"""

import contextlib
import math
import threading
from collections.abc import Iterator
from contextvars import ContextVar

from ekiden_transport.errors import EngineUnavailableError, InvalidRequestError

MAX_REQUEST_BYTES = 256 << 20
# A request that holds up to the first figure may fill that share of the budget. So whatever the larger requests hold,
# there is room left for smaller ones.
_SHARES = ((64 << 10, 7 / 8), (1 << 20, 6 / 8), (math.inf, 4 / 8))
_URGENT_SHARE = 1 / 8  # What health checks, aborts and operators may use beyond that.


class BudgetSpentError(EngineUnavailableError):
    """Other requests hold the memory that this one needs. It is a 503: the same request may succeed later."""


class RequestTooLargeError(InvalidRequestError):
    """The request needs more memory than any one may hold. It is a 413."""


class Budget:
    """The bytes that all of a server's requests hold."""

    def __init__(self, max_bytes: int = 1 << 30) -> None:
        self.max_bytes = max_bytes
        self.num_bytes = 0
        self.lock = threading.Lock()  # Requests are also prepared in threads.


class Account:
    """The bytes that one request holds."""

    def __init__(self, budget: Budget) -> None:
        self.num_bytes = 0
        self.is_urgent = False
        self._budget = budget
        self._is_closed = False

    @property
    def is_tight(self) -> bool:
        """Whether it should do without what it need not hold, to leave room for what it or others must."""
        return self.num_bytes > MAX_REQUEST_BYTES // 4 or self._budget.num_bytes > self._ceiling(self.num_bytes)

    def charge(self, num_bytes: int, what: str) -> None:
        """Add to what the request holds, or raise and add nothing."""
        with self._budget.lock:
            if self._is_closed:  # A thread may outlive the request that started it.
                return
            held = self.num_bytes + num_bytes
            if held > MAX_REQUEST_BYTES:
                limit = f"{MAX_REQUEST_BYTES >> 20} MiB"
                raise RequestTooLargeError(f"with {what}, the request needs more than the {limit} that one may hold")
            ceiling = self._ceiling(held)
            if self._budget.num_bytes + num_bytes > ceiling:
                raise BudgetSpentError(
                    f"requests in progress hold too much of their {ceiling >> 20} MiB to make room for this one, "
                    f"with {what}; retry later, or raise --request-memory-gib"
                )
            self.num_bytes = held
            self._budget.num_bytes += num_bytes

    def overdraw(self, num_bytes: int) -> None:
        """Charge for memory that is already spent, where a refusal would lose a stream. Others then get less."""
        with self._budget.lock:
            if not self._is_closed:
                self.num_bytes += num_bytes
                self._budget.num_bytes += num_bytes

    def release(self, num_bytes: int) -> None:
        with self._budget.lock:
            num_bytes = min(num_bytes, self.num_bytes)
            self.num_bytes -= num_bytes
            self._budget.num_bytes -= num_bytes

    def duplicate(self, what: str) -> "Account":
        """A second account with the same charge, for what will outlive the request. The caller must close it."""
        account = Account(self._budget)
        account.charge(self.num_bytes, what)
        return account

    def close(self) -> None:
        """Release everything, and ignore any later charge."""
        with self._budget.lock:
            self._is_closed = True
            self._budget.num_bytes -= self.num_bytes
            self.num_bytes = 0

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        """Make this the account that `charge` and `release` use."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def _ceiling(self, held: int) -> int:
        share = next(share for size, share in _SHARES if held <= size)
        return int(self._budget.max_bytes * (share + _URGENT_SHARE if self.is_urgent else share))


_current: ContextVar[Account | None] = ContextVar("account", default=None)


def current_account() -> Account | None:
    """The current request's account, for code that will have to charge it from outside the request's tasks."""
    return _current.get()


def charge(num_bytes: int, what: str) -> None:
    """Charge the current request until it ends. `what` follows "with" in the error, as in "with its images".

    Raises `BudgetSpentError` if there is no room now, and `RequestTooLargeError` if there never will be.
    """
    if account := _current.get():
        account.charge(num_bytes, what)


def release(num_bytes: int) -> None:
    """Give back part of a charge before the request ends."""
    if account := _current.get():
        account.release(num_bytes)


@contextlib.contextmanager
def charged(num_bytes: int, what: str) -> Iterator[None]:
    """Charge the current request while a block runs."""
    charge(num_bytes, what)
    try:
        yield
    finally:
        release(num_bytes)
