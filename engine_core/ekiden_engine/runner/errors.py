"""Whose fault an exception in a step is: one row's, or no row's at all."""

import logging

from ekiden_engine.scheduling.plan import Pause
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_transport.errors import EkidenError, InvalidRequestError, RequestFailedError

logger = logging.getLogger(__name__)


def row_error(sequence: Sequence, error: Exception) -> EkidenError:
    """What to tell the client about an exception that its row raised. One that is not its own fault is logged."""
    if isinstance(error, InvalidRequestError):
        return error
    logger.error("Request %r failed", sequence.request.request_id, exc_info=error)
    return RequestFailedError(f"the engine failed on this request: {error!r}")


class PauseError(Exception):
    """Carries what a pause raised out through the forward pass that called it, which has done nothing wrong."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


def marking_errors(pause: Pause) -> Pause:
    """The same pause, but whatever it raises comes wrapped in a `PauseError`."""

    def marked() -> None:
        try:
            pause()
        except Exception as error:
            raise PauseError(error) from error

    return marked
