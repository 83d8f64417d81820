"""The view for `open(on_error="skip")`: the rows that can be read."""

import warnings

import numpy as np

from batchwire.codecs.decode import decode_image
from batchwire.data.costs import read_through
from batchwire.data.source import Source
from batchwire.data.views.view import Selection
from batchwire.errors import FormatError, SchemaError, faults_in
from batchwire.native.jit import Ints
from batchwire.native.refs import RAW, StoredImage
from batchwire.threads import ordered_map, thread_count

_ROWS_TO_CHECK, _PICTURES_TO_CHECK = 4096, 8
_SKIPS_TO_SHOW = 20


def without_unreadable(source: Source) -> Source:
    """Reads and decodes every row, since only that finds a truncated JPEG, and reports those that fail."""
    step = _PICTURES_TO_CHECK if any(spec.is_picture for spec in source.specs.values()) else _ROWS_TO_CHECK
    chunks = (np.arange(start, min(start + step, len(source))) for start in range(0, len(source), step))
    workers = thread_count(None)
    with ordered_map(lambda rows: _faults(source, rows), chunks, workers, ahead=2 * workers) as results:
        faults = {row: message for found in results for row, message in found.items()}
    if not faults:
        return source
    messages = list(faults.values())
    if len(faults) == len(source):
        raise FormatError(f"none of the {len(source)} samples can be read. The first is {messages[0]}")
    more = [f"and {len(faults) - _SKIPS_TO_SHOW} more"] if len(faults) > _SKIPS_TO_SHOW else []
    head = f"left out {len(faults)} of {len(source)} samples, which dataset.skipped lists:"
    warnings.warn("\n  ".join([head, *messages[:_SKIPS_TO_SHOW], *more]), stacklevel=3)
    selection = Selection(source, np.delete(np.arange(len(source)), list(faults)))
    selection.skipped = [*source.skipped, *messages]
    return selection


def _faults(source: Source, rows: Ints) -> dict[int, str]:
    """The message for each of these rows that cannot be read."""

    def attempt(part: slice) -> Exception | None:
        try:
            for portion in read_through(source, rows[part], list(source.specs)):
                for key, refs in portion.items():
                    spec = source.specs[key]
                    for ref in refs.table[refs.table["encoding"] != RAW] if spec.kind == "image" else ():
                        decode_image(StoredImage.of_ref(ref, spec.channels))
        except (FormatError, SchemaError, OSError) as error:
            if isinstance(error, OSError) and not _is_one_rows(error, source):
                raise
            return error.with_traceback(None)
        return None

    whole = slice(0, len(rows))
    failure = attempt(whole)
    faults = () if failure is None else faults_in(whole, failure, attempt)
    return {int(rows[at]): f"{source.name(int(rows[at]))}: {error}" for at, error in faults}


def _is_one_rows(error: OSError, source: Source) -> bool:
    """A user's dataset may fail to open one file. A store that is down, or that refuses us, is no fault of a row."""
    is_remote = source.read_ahead.parts() is not None
    return source.runs_python and not is_remote and not isinstance(error, ConnectionError | TimeoutError)
