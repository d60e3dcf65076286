"""The errors that Ekiden reports to its callers."""

from typing import Literal

RequestState = Literal["unsent", "waiting", "running"]


class EkidenError(Exception):
    """The base of every error that Ekiden raises on purpose. Its message is one line, written for the user."""


class StartupError(EkidenError):
    """A server or an engine cannot start with this model, option or address."""


class InvalidRequestError(EkidenError, ValueError):
    """The request can never succeed as written. `param` names the field at fault, if one is."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLongError(InvalidRequestError):
    """The prompt, or the prompt with its output, does not fit the context or the KV pool.

    Clients recognise it by the words that `prompt_too_long` puts in its message.
    """


class UnknownTokenError(InvalidRequestError):
    """A token id is outside the vocabulary."""


class NotFoundError(InvalidRequestError):
    """The request names a model, an engine or a reservation that does not exist."""


class EngineUnavailableError(EkidenError):
    """The engine is full, stopping or gone. The same request may succeed later."""


class OtherWeightsError(EngineUnavailableError):
    """The engine does not have the weights that the request names, or has replaced those that it began with."""


class RequestFailedError(EkidenError):
    """The engine accepted the request and could not compute it."""


class RequestAbortedError(RequestFailedError):
    """The request was aborted. This is raised where the reply has no finish reason in which to say so."""

    def __init__(self, message: str = "the request was aborted") -> None:
        super().__init__(message)


class EngineLostError(EngineUnavailableError):
    """The engine has died or stalled.

    `request_state` is how far this request had got there: it was not yet sent, was waiting, or may have been in the
    engine's last step.
    """

    def __init__(self, message: str, request_state: RequestState = "unsent") -> None:
        super().__init__(message)
        self.request_state = request_state


class RequestMovedError(Exception):
    """The request has been taken off its engine, to go on elsewhere.

    `tickets` has, for each choice's index, the ticket that leads to its KV. This is not an `EkidenError`, so that a
    router which handles those lets it through.
    """

    def __init__(self, tickets: dict[int, str] | None = None) -> None:
        super().__init__("the request has left its engine")
        self.tickets = tickets or {}


def with_field_renamed(error: InvalidRequestError, names: dict[str, str]) -> InvalidRequestError:
    """The same error, for a caller who knows its field by another name."""
    if error.param not in names:
        return error
    name = names[error.param]
    message = str(error)
    if not message.startswith("prompt is too long"):  # Clients depend on these exact words.
        message = message.replace(error.param, name, 1)
    return type(error)(message, name)


def first_line(error: BaseException) -> str:
    """The first line of an error's message, or else its type's name, for quoting in a message of one line."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
