"""Opens a file of sound or video in the same way with every release of PyAV."""

import io
from typing import Any, BinaryIO


def open_container(av: Any, file: BinaryIO | io.RawIOBase, **options: Any) -> Any:
    """Opens a file for reading, also if a tag such as its title is not UTF-8."""
    if av.__version__.startswith("18."):  # Later releases put up with such tags, and lack this argument.
        options["metadata_errors"] = "ignore"
    return av.open(file, "r", **options)
