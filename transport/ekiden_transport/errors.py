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

    def renaming(self, fields: dict[str, str]) -> "InvalidRequestError":
        """The same error, for a caller who knows its field by another name."""
        if self.param not in fields:
            return self
        name, message = fields[self.param], str(self)
        is_overflow = message.startswith("prompt is too long")  # Clients match these words.
        return type(self)(message if is_overflow else message.replace(self.param, name, 1), name)


class NotFoundError(InvalidRequestError):
    """The request names a model, an engine or a reservation that does not exist."""


class EngineUnavailableError(EkidenError):
    """The engine is full, stopping or gone. The same request may succeed later."""


class RequestFailedError(EkidenError):
    """The engine accepted the request and could not compute it."""
