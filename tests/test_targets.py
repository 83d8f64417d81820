"""Under the bounds checks, no kernel can write past its target. Without them, the check is not compiled."""

import os

import numba
import numpy as np
import pytest
import torch

import batchwire as bw
from batchwire import stages as S
from batchwire.native import memory, uncached
from batchwire.native import targets as native_targets
from batchwire.native.targets import batch_targets
from tests.helpers import python

checked = pytest.mark.skipif(os.environ.get("NUMBA_BOUNDSCHECK") != "1", reason="needs the bounds checks")

RAISES = """
import numba, numpy as np
from batchwire.native.memory import copy
from batchwire.native.uncached import store_uncached
for write in (copy, store_uncached):
    kernel = numba.njit(lambda target, at, source, nbytes: write(target, at, source, nbytes))
    kernel(np.empty(8), 0, 0, 0)
    print("IndexError" in kernel.inspect_llvm(kernel.signatures[0]))
"""


@checked
@pytest.mark.parametrize("write", [memory.copy, uncached.store_uncached])
def test_a_write_may_fill_its_target_but_not_pass_either_end(write):
    kernel = numba.njit(lambda target, at, source, nbytes: write(target, at, memory.address_of(source), nbytes))
    block, ones = torch.zeros(256).numpy(), np.ones(256, np.float32)  # torch starts it on a cache line.
    target = block[64:128]
    for at, nbytes in [(0, 257), (0, 320), (64, 256), (257, 0), (-64, 64), (0, -1)]:
        with pytest.raises(IndexError):
            kernel(target, at, ones, nbytes)
    assert not block.any()
    kernel(target, 256, ones, 0)
    kernel(target, 0, ones, 256)
    assert np.flatnonzero(block).tolist() == list(range(64, 128))


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "expected"), [(0, "False"), (1, "True")])
def test_the_check_is_compiled_only_with_the_bounds_checks(setting, expected):
    assert python("-c", RAISES, NUMBA_BOUNDSCHECK=setting).split() == [expected] * 2


def test_targets_are_the_rows_of_their_leaves():
    one, other = torch.zeros(4, 3), torch.zeros(2, 3, 5, 5).contiguous(memory_format=torch.channels_last)
    targets = batch_targets([(one, 1, 3), (one[:0], 0, 0), (other, 0, 2)])
    assert targets.tolist() == [(row.data_ptr(), row.nbytes) for row in (*one[1:3], *other)]
    with pytest.raises(IndexError):
        batch_targets([(one, 0, 5)])


@checked
@pytest.mark.parametrize(("key", "stages"), [("label", []), ("image", [S.CenterCrop(8)])])
def test_a_loader_whose_targets_are_too_short_raises(lossless, monkeypatch, key, stages):
    make = native_targets._targets

    def shortened(pieces):
        targets = make(pieces)
        targets["length"] -= 1
        return targets

    loader = bw.Loader(lossless, 2, keys=[key], stages=stages)
    monkeypatch.setattr(native_targets, "_targets", shortened)
    with pytest.raises(bw.StageError, match="IndexError"):
        loader.peek()
