"""The error for an image file that has lost part of its picture."""

from batchwire.errors import FormatError, SchemaError


class DamagedImageError(FormatError, SchemaError):
    """The file is damaged data, and it is also a value that its key cannot hold, so either handler catches it."""


def reworded(error: FormatError | SchemaError, message: str) -> FormatError | SchemaError:
    """An error of the same class with another message. Damage stays damage, whatever it has been wrapped in."""
    cause: BaseException | None = error
    while isinstance(cause, FormatError | SchemaError):
        if isinstance(cause, DamagedImageError):
            return DamagedImageError(message)
        cause = cause.__cause__ or cause.__context__
    return type(error)(message)
