"""Conditional writes on stores that speak S3, which differ in how they want an ETag spelled."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any, TypeAlias

from batchwire.data.remote.failures import Failure

Spelling: TypeAlias = Callable[[str], str]


def _quoted(tag: str) -> str:
    return f'"{_bare(tag)}"'


def _bare(tag: str) -> str:
    return tag.strip('"')


def speaks_s3(files: Any) -> bool:
    return "s3" in ((files.protocol,) if isinstance(files.protocol, str) else files.protocol)


def find_spelling(files: Any, path: str) -> Spelling | None:
    """The spelling with which a wrong ETag fails in `If-Match` and a right one succeeds, or None if there is none.

    A store may ignore the condition, refuse it, require the quotes, or take them for part of the tag. The trial
    leaves an object at `path`.
    """
    for spelling in (_quoted, _bare):
        files.pipe_file(path, b"")
        right, wrong = files.info(path, refresh=True).get("ETag") or "", "0" * 32
        try:
            if not put_if(b"", spelling(wrong), files, path) and put_if(b"", spelling(right), files, path):
                return spelling
        except OSError as error:
            failure = Failure.of(error)
            if failure.lasting_type is not ConnectionError:  # Anything but a refusal of the request's form.
                raise
    return None


def put_if(data: bytes, tag: str | None, files: Any, path: str) -> bool:
    """Whether the object still had this ETag, or for None was still absent, and so was written."""
    condition = {"mode": "create"} if tag is None else {"IfMatch": tag}
    try:
        files.pipe_file(path, data, chunksize=1 << 30, **condition)  # In one request.
    except OSError as error:
        failure = Failure.of(error)
        if failure.status in (HTTPStatus.CONFLICT, HTTPStatus.PRECONDITION_FAILED) or failure.s3_code == "NoSuchKey":
            return False
        raise
    return True
