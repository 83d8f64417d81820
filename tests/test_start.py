"""What makes a start quick changes no result, and a user who waits is told why."""

import gc
import logging
from types import SimpleNamespace

import numba
import numpy as np
import pytest

from batchwire.native import jit, waiting
from batchwire.native.internals import numba_is_tested
from tests.helpers import python

PAIR = np.dtype([("a", np.int64), ("b", np.uint8)])


def compiled(function, decorator=jit.kernel):
    """A kernel that is not loaded from the cache."""
    kernel = decorator(function)
    kernel._cache = kernel._cache._no_cache
    return kernel


def _scalars(a, b):
    return min(a, b), max(a, b), int(b)


def _arrays(rows, columns):
    return np.zeros((rows, columns), np.float32), np.empty(rows, PAIR), np.zeros(np.int32(columns), np.bool_)


@pytest.mark.parametrize(
    "pair",
    [(3, -4), (7, -2.5), (np.float32(1.5), np.float32(-0.0)), (np.uint8(200), np.int32(-1)), (np.uint64(2), 1)],
)
def test_min_max_and_int_give_numbas_values_and_types(pair):
    ours, stock = compiled(_scalars, jit.brief_kernel), numba.njit(_scalars)
    assert ours(*pair) == stock(*pair)
    assert ours.nopython_signatures == stock.nopython_signatures


def test_new_arrays_are_numpys_and_need_no_compile_of_their_own():
    kernel = compiled(_arrays)
    with numba.core.event.install_recorder("numba:compile") as compiles:
        found = kernel(3, 5)
    for ours, numpys in zip(found, _arrays(3, 5), strict=True):
        assert (ours.shape, ours.strides, ours.dtype) == (numpys.shape, numpys.strides, numpys.dtype)
    assert not found[0].any()
    assert not found[2].any()
    assert kernel(0, 0)[0].shape == (0, 0)
    assert len(compiles.buffer) == 2 or not numba_is_tested()  # One start, and one end.
    for impossible in ((-1, 2), (-1, -1), (1 << 40, 1 << 30)):
        with pytest.raises(ValueError, match=r"negative|too big"):
            kernel(*impossible)


@pytest.mark.parametrize("collecting", [True, False])
def test_the_garbage_collector_is_left_as_it_was_even_by_a_failed_compile(collecting):
    (gc.enable if collecting else gc.disable)()
    try:
        with pytest.raises(numba.TypingError):
            compiled(_arrays)(1.5, 2)
        assert gc.isenabled() == collecting
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("seconds", "ours", "rank", "notices"),
    [([0.3] * 3, True, "0", 0), ([0.6] * 9, True, "0", 1), ([0.6] * 9, False, "0", 0), ([0.6] * 9, True, "1", 0)],
)
def test_a_long_wait_for_our_kernels_is_explained_once_a_machine(monkeypatch, caplog, seconds, ours, rank, notices):
    watcher, kernel, now = waiting.Watcher(), compiled(_scalars), 0.0
    monkeypatch.setattr(waiting, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setenv("LOCAL_RANK", rank)
    if ours:
        watcher.kernels.add(kernel)
    for duration in seconds:
        compiling = SimpleNamespace(data={"dispatcher": kernel})
        watcher.on_start(compiling)
        now += duration
        watcher.on_end(compiling)
        now += 100  # Time between compiles is no wait.
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * notices


def test_the_notice_survives_strict_warnings_and_a_warm_start_neither_shows_it_nor_loads_the_compiler(tmp_path):
    script = """
import sys, warnings
from batchwire.loading.sampling.runs import _draws
from batchwire.native import waiting
waiting._PATIENCE, sys.stderr = 0, sys.stdout
warnings.simplefilter("error")
_draws(0, 2)
print("numba.np.arraymath" in sys.modules)
"""
    cold, warm = (python("-c", script, NUMBA_CACHE_DIR=tmp_path) for _ in range(2))
    assert cold.count("batchwire: compiling kernels") == 1
    assert warm == f"{not numba_is_tested()}\n"


@pytest.mark.slow
def test_after_the_compile_command_usual_loops_compile_nothing(tmp_path):
    script = f"""
import numba, torch, batchwire as bw
from batchwire import stages as S
from tests.helpers import photo
samples = [{{"image": photo(90, 120 + row, row), "label": row}} for row in range(20)]
bw.write({str(tmp_path / "ds")!r}, samples, {{"image": bw.fields.Image(max_side=100, quality=80)}}, progress=False)
stages = [S.RandomResizedCrop(32), S.RandomHorizontalFlip(), S.Normalize((0.5, 0.4, 0.3), (0.2, 0.2, 0.2))]
with numba.core.event.install_recorder("numba:compile") as compiles:
    for options in ({{}}, {{"dtype": torch.bfloat16, "memory_format": torch.channels_last}}):
        assert len(list(bw.Loader({str(tmp_path / "ds")!r}, 5, True, stages=stages, **options))) == 4
print([event.data["dispatcher"] for _, event in compiles.buffer])
"""
    cache = {"NUMBA_CACHE_DIR": tmp_path / "cache", "NUMBA_BOUNDSCHECK": 0}
    assert str(tmp_path / "cache") in python("-m", "batchwire", "compile", **cache)
    assert python("-c", script, **cache) == "[]\n"
