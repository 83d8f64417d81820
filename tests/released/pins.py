"""Reads the pins in `tests/frozen/`, which say what a release gave.

With BATCHWIRE_ADD_PINS=1, a test records a pin that is missing. Nothing ever changes one that exists.
"""

import json
import os

import numpy as np
import pytest

from tests.helpers import ROOT

FROZEN = ROOT / "tests" / "frozen"


def _require_adding(name):
    if os.environ.get("BATCHWIRE_ADD_PINS") != "1":
        pytest.fail(f"{name} has no pin. If it is new, record it by running this test with BATCHWIRE_ADD_PINS=1")


def pinned_file(name, write):
    """The path of a frozen file, which `write(path)` made."""
    path = FROZEN / name
    if not path.exists():
        _require_adding(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path)
    return path


def pinned_value(file, name, make):
    """The value that `make()` gave. Each pin is one line of the file."""
    path = FROZEN / file
    pins = dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}
    if name not in pins:
        _require_adding(name)
        line = json.dumps([name, make()], separators=(",", ":"))
        with path.open("a", newline="\n") as lines:
            print(line, file=lines)
        return json.loads(line)[1]
    return pins[name]


def arrays_of(batches):
    """Each leaf of each TensorDict in a dict, under a name such as "epoch 0/next/reward"."""
    return {
        "/".join([title, *([key] if isinstance(key, str) else key)]): leaf.numpy()
        for title, batch in batches.items()
        for key, leaf in batch.items(True, True)
    }


def assert_pinned_arrays(name, arrays, tolerance):
    """`tolerance(key, array)` is how far a value may be from its pin, as CPUs round differently."""
    with np.load(pinned_file(f"{name}.npz", lambda path: np.savez_compressed(path, **arrays))) as pins:
        assert sorted(arrays) == sorted(pins), name
        for key, array in arrays.items():
            pin, where = pins[key], f"{name}: {key}"
            assert (array.dtype, array.shape) == (pin.dtype, pin.shape), where
            np.testing.assert_allclose(array.astype(float), pin, rtol=0, atol=tolerance(key, array), err_msg=where)
