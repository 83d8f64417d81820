"""The folder at a URL. This is the only module that imports fsspec, or sees credentials."""

import os
import random
import re
import threading
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeGuard, TypeVar

from batchwire import extras
from batchwire.data.remote.failures import Failure
from batchwire.errors import BatchwireError
from batchwire.schema import quote

Result = TypeVar("Result")

PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
"""Seconds between the tries of a request."""

_URL = re.compile(r"(\w[\w+.-]*::)*[A-Za-z][\w+.-]+://")
_USER = re.compile(r"(?<=://)[^/\s]*:\S*@|(?:(?<=http://)|(?<=https://))[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")
_SECRET_OPTION = re.compile(r"key|secret|token|pass|auth|credential|signature|connection|cookie|header", re.IGNORECASE)

# A forked child must not finalise its parent's clients, which would close the connections that they share.
_clients: dict[int, Any] = {}


class Stopped(Exception):
    """Nobody waits for this work any more."""


def is_url(data: object) -> TypeGuard[str]:
    return isinstance(data, str) and _URL.match(data) is not None


def is_remote(path: object) -> TypeGuard[str]:
    return is_url(path) and not path.startswith("file://")


class Location:
    """A folder at a URL, for any thread or forked child. Its `str`, and its errors, hold no credentials."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        if not isinstance(options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not a {type(options).__name__}")
        self._url, self._options = url, dict(options or {})
        self._local = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Location, (self._url, self._options)

    def __str__(self) -> str:
        return _QUERY.sub(r"\1", _USER.sub("", self._url)).rstrip("/")

    def name(self, file: str) -> str:
        """A file's URL, for a message."""
        return f"{self}/{file}"

    def connect(self) -> tuple[Any, str]:
        """The file system, and the folder's path in it. Few are safe to share between threads, and none with a fork."""
        if getattr(self._local, "pid", None) != os.getpid():
            self._local.connection = self._connect()
            self._local.pid = os.getpid()
        return self._local.connection  # type: ignore[no-any-return]

    def _connect(self) -> tuple[Any, str]:
        try:
            import fsspec

            files, root = fsspec.url_to_fs(self._url, **self._options)
        except ImportError as error:
            ours = error.name == "fsspec" or re.search(r"\bs3a?://", self._url)
            raise ImportError(f"{quote(self)} needs a package. {extras.advice('s3') if ours else error}") from error
        except Exception as error:
            kind = OSError if isinstance(error, OSError) else ValueError
            raise kind(f"cannot reach {quote(self)}: {self.describe(error)}") from None
        if files.async_impl:
            _clients[id(files)] = files
        return files, root

    def request(
        self, file: str, call: Callable[[Any, str], Result], stop: threading.Event | None = None, tries: int = 0
    ) -> Result:
        """Runs `call(file_system, path)`, and tries again for a minute after failures that may pass.

        `tries` ends that sooner if no server answers. One that says that it is busy gets the whole minute.
        """
        files, root = self.connect()
        folder, mark, query = root.partition("?") if root.startswith(("http://", "https://")) else (root, "", "")
        path = (f"{folder.rstrip('/')}/{file}" if folder and file else folder or file) + mark + query
        stop = stop or threading.Event()
        failures = 0
        while not stop.is_set():
            try:
                return call(files, path)
            except BatchwireError:
                raise
            except Exception as error:
                failure = Failure.of(error)
                most = tries if tries and failure.status is None else len(PAUSES) + 1
                if failure.lasting_type or failures + 1 >= most:
                    # The cause is left out: a traceback would print it, credentials and all.
                    raise self._error(file, failure, failures + 1) from None
            # Ranks that failed together should not come back together.
            stop.wait(PAUSES[failures] * random.SystemRandom().uniform(0.5, 1.5))
            failures += 1
        raise Stopped

    def _error(self, file: str, failure: Failure, tries: int) -> Exception:
        kind, reason = failure.lasting_type, self.describe(failure.error)
        if failure.status is not None:
            reason = f"HTTP status {failure.status}, {reason}"
        if kind is PermissionError:
            reason = f"access was refused ({reason}). Check the credentials in storage_options= or the environment"
        elif kind is None and tries > 1:
            reason = f"failed {tries} times, last with {reason}"
        return (kind or ConnectionError)(f"{quote(self.name(file))}: {reason}")

    def describe(self, error: BaseException) -> str:
        """Another library's error, without credentials, and with nothing that a terminal would act on."""
        text = _QUERY.sub(r"\1", _USER.sub("", str(error)))
        in_url = [user[:-1].split(":", 1)[-1] for user in _USER.findall(self._url)]
        secrets = {*in_url, *map(urllib.parse.unquote, in_url), *_secrets(self._options, False)}
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            text = text.replace(secret, "***")
        return f"{type(error).__name__}: " + quote(text.replace('"', "'"))[1:-1]


def _secrets(value: object, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, secret or bool(_SECRET_OPTION.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, secret)
    elif secret and isinstance(value, str):
        yield value
