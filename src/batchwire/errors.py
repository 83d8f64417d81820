"""The exceptions that batchwire raises. Each is also the built-in exception that fits."""


class BatchwireError(Exception):
    """The base of batchwire's own exceptions."""


class SchemaError(BatchwireError, ValueError):
    """A value does not fit its key: it is missing, unreadable, or of another shape, dtype or kind."""


class FormatError(BatchwireError, ValueError):
    """Stored data is damaged, or is in a format that this release does not read."""


class PlanError(BatchwireError, ValueError):
    """A loader, stage or buffer was asked for something impossible.

    Most are raised when it is built. One that depends on the ranks or on the use that is made of it comes later.
    """


class StageError(BatchwireError, RuntimeError):
    """A stage failed while a batch was being made."""


class MismatchError(BatchwireError, RuntimeError):
    """Ranks disagree on something that they must share."""


def inert(text: str) -> str:
    """For a message: with nothing in it that a terminal would act on."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
