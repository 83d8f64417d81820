"""The view for `open(on_error="skip")`: the rows that can be read."""

import numpy as np

from batchwire.data.costs import read_through
from batchwire.data.source import Source
from batchwire.data.views.view import Selection
from batchwire.errors import FormatError, SchemaError, faults_in, warn_user
from batchwire.fields.layouts.sound import SoundLayout, check_files
from batchwire.fields.table import layout_of
from batchwire.native.jit import Ints
from batchwire.native.refs import RAW
from batchwire.threads import ordered_map, thread_count

_ROWS_TO_CHECK, _FILES_TO_CHECK = 4096, 8
_SKIPS_TO_SHOW = 20


def without_unreadable(source: Source) -> Source:
    """Reads and decodes every row, since only that finds a truncated JPEG, and reports those that fail."""
    layouts = map(layout_of, source.specs.values())
    has_files = any(layout.has_size or isinstance(layout, SoundLayout) for layout in layouts)
    size = _FILES_TO_CHECK if has_files else _ROWS_TO_CHECK
    chunks = (np.arange(start, min(start + size, len(source))) for start in range(0, len(source), size))
    workers, is_known = thread_count(None), np.zeros(len(source), bool)
    is_known[source.known_faults()] = True
    with ordered_map(lambda rows: _faults(source, rows, is_known[rows]), chunks, workers, ahead=2 * workers) as results:
        faults = {row: message for found in results for row, message in found.items()}
    if not faults:
        return source
    messages = list(faults.values())
    if len(faults) == len(source):
        raise FormatError(f"none of the {len(source)} samples can be read. The first is {messages[0]}")
    more = [f"and {len(faults) - _SKIPS_TO_SHOW} more"] if len(faults) > _SKIPS_TO_SHOW else []
    head = f"left out {len(faults)} of {len(source)} samples, which dataset.skipped lists:"
    warn_user("\n  ".join([head, *messages[:_SKIPS_TO_SHOW], *more]))
    selection = Selection(source, np.delete(np.arange(len(source)), list(faults)))
    selection.skipped = [*source.skipped, *messages]
    return selection


def _faults(source: Source, rows: Ints, is_known: np.ndarray) -> dict[int, str]:
    """The message for each of these rows that cannot be read. Those that are known to fail need no search."""
    rows, known, keys = np.concatenate([rows[is_known], rows[~is_known]]), int(is_known.sum()), list(source.specs)

    def attempt(part: slice) -> Exception | None:
        try:
            is_one = part.stop - part.start == 1
            for portion in [source.read(rows[part], keys)] if is_one else read_through(source, rows[part], keys):
                for key, refs in portion.items():
                    layout = layout_of(source.specs[key])
                    for at in set(np.nonzero(refs.table["encoding"] != RAW)[0].tolist()) if layout.has_size else ():
                        layout.decoded(refs, at)
                    if isinstance(layout, SoundLayout):
                        check_files(refs.table["sound"])
        except Exception as error:
            if not isinstance(error, FormatError | SchemaError) and not _is_fault_of_row(error, source):
                raise
            return error.with_traceback(None)
        return None

    faults: dict[int, Exception] = {}
    for part in (*(slice(at, at + 1) for at in range(known)), slice(known, len(rows))):
        failure = attempt(part)
        faults.update(() if failure is None else faults_in(part, failure, attempt))
    return dict(sorted((int(rows[at]), f"{source.name(int(rows[at]))}: {error}") for at, error in faults.items()))


def _is_fault_of_row(error: Exception, source: Source) -> bool:
    """Whether this is one row's fault, as when a user's dataset cannot decode a file. A store that is down is not."""
    is_remote = source.read_ahead.parts() is not None
    return source.runs_python and not is_remote and not isinstance(error, ConnectionError | TimeoutError | MemoryError)
