"""Tells what a file system's error means: by the server's HTTP status where there is one, and else by its type.

The type alone misleads. fsspec raises `FileNotFoundError` when it cannot get a file's size over HTTP for any reason,
and a plain `OSError` stands for most of S3's errors.
"""

from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import NamedTuple

_LASTING_TYPES = (FileNotFoundError, FileExistsError, PermissionError, NotImplementedError, TypeError)
_ABSENT = (HTTPStatus.NOT_FOUND, HTTPStatus.GONE)
_REFUSED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.PROXY_AUTHENTICATION_REQUIRED)
_BUSY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_EARLY, HTTPStatus.TOO_MANY_REQUESTS)
_PASSING_S3_CODES = {
    "BadDigest",
    "IncompleteBody",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "XAmzContentSHA256Mismatch",
}
"""These come with a status from 400 to 499, although the same request may well succeed."""


class Failure(NamedTuple):
    error: BaseException
    """The error that says what happened, which may be the cause of the one that was raised."""
    status: int | None = None
    s3_code: str | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        for cause in _causes(error):
            response = getattr(cause, "response", None)
            if isinstance(response, Mapping):  # botocore's
                status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
                return cls(error, status, response.get("Error", {}).get("Code"))
            # aiohttp's, or that of requests and httpx
            status = getattr(cause, "status", None) or getattr(response, "status_code", None)
            if isinstance(status, int):
                return cls(cause, status)
            if isinstance(cause, ConnectionError | TimeoutError) or type(cause).__module__.startswith("aiohttp."):
                return cls(cause)
        return cls(error)

    @property
    def lasting_type(self) -> type[Exception] | None:
        """The exception to raise at once, or None if another try may succeed."""
        if self.status is None or self.status < HTTPStatus.MULTIPLE_CHOICES:
            return next((kind for kind in _LASTING_TYPES if isinstance(self.error, kind)), None)
        if self.status in _ABSENT:
            return FileNotFoundError
        if self.status in _BUSY or self.s3_code in _PASSING_S3_CODES:
            return None
        if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR and self.status != HTTPStatus.NOT_IMPLEMENTED:
            return None
        # S3 gives an expired token the status 400.
        return PermissionError if self.status in _REFUSED or self.s3_code == "ExpiredToken" else ConnectionError


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        yield error
        seen.add(id(error))
        error = error.__cause__
