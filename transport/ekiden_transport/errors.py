"""The errors that Ekiden reports to its callers."""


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
    """Clients recognise it by the words that `prompt_too_long` gives it."""


class UnknownTokenError(InvalidRequestError):
    """A token id is outside the vocabulary."""


class NotFoundError(InvalidRequestError):
    """The request names a model, an engine or a reservation that does not exist."""


class EngineUnavailableError(EkidenError):
    """The engine is full, stopping or gone. The same request may succeed later."""


class RequestFailedError(EkidenError):
    """The engine accepted the request and could not compute it."""


class RequestAbortedError(RequestFailedError):
    """For a reply that has no finish reason in which to say so."""

    def __init__(self, message: str = "the request was aborted") -> None:
        super().__init__(message)


class EngineLostError(EngineUnavailableError):
    """The engine has died or stalled. `num_affected` is how many requests it had; 0 if this was not yet one."""

    def __init__(self, message: str, num_affected: int = 0) -> None:
        super().__init__(message)
        self.num_affected = num_affected


class RequestMovedError(Exception):
    """The request has been taken off its engine, to go on elsewhere. Its tickets, by choice, lead to its KV.

    It is no `EkidenError`, so that a router which handles those lets it through.
    """

    def __init__(self, tickets: dict[int, str] | None = None) -> None:
        super().__init__("the request has left its engine")
        self.tickets = tickets or {}


def with_field_renamed(error: InvalidRequestError, names: dict[str, str]) -> InvalidRequestError:
    """The same error, for a caller who knows its field by another name."""
    if error.param not in names:
        return error
    name, message = names[error.param], str(error)
    return type(error)(
        message if isinstance(error, PromptTooLongError) else message.replace(error.param, name, 1), name
    )


def first_line(error: BaseException) -> str:
    """What a library's error says, for a message of one line."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
