import shutil

import numba
import pytest
from numba.core import codegen

from batchwire.native import jit
from batchwire.native.internals import numba_is_tested
from tests.helpers import ROOT, python

COUNTING = """
import numba.core.event, torch
import batchwire as bw
from tests.helpers import training_stages
with numba.core.event.install_recorder("numba:compile") as compiles:
    batch = bw.Loader({path!r}, 10, shuffle=True, stages=training_stages(), dtype=torch.float16).peek()
print(len(compiles.buffer), batch["image"].double().abs().mean().item())
"""

SMALL = """
from batchwire.loading.sampling.runs import _draws
print(_draws(0, 2).tolist(), sum(_draws.stats.cache_misses.values()))
"""
DRAWS = str([0xE220A8397B1DCDAF >> 1, 0x6E789E6AA1B965F4 >> 1])  # SplitMix64's first outputs for seed 0.

AT_ONCE = """
import multiprocessing, numba, numpy as np
from batchwire.loading.sampling.runs import _draws
numba.njit(lambda: np.empty(1))()  # Loads the compiler once, for all.
context = multiprocessing.get_context("fork")
barrier = context.Barrier(8)
def rank(_):
    barrier.wait()
    return _draws(0, 2).tolist()
with context.Pool(8) as ranks:
    print(*ranks.map(rank, range(8), 1), sep="\\n")
"""

FORKING = """
import os, signal, threading, time
from numba.core.compiler_lock import global_compiler_lock
from batchwire.loading.sampling.runs import _draws
def compile_slowly():
    with global_compiler_lock:
        compiling.set()
        time.sleep(0.3)
compiling = threading.Event()
threading.Thread(target=compile_slowly).start()
compiling.wait()
if not os.fork():
    signal.alarm(60)
    print(_draws(0, 2).tolist(), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(ROOT / "src/batchwire", tmp_path / "batchwire", ignore=shutil.ignore_patterns("__pycache__"))


@pytest.mark.slow
def test_a_second_process_compiles_nothing_and_a_generic_cpu_gives_the_same_batch(tiled, tmp_path):
    script = COUNTING.format(path=str(shutil.copytree(tiled._source._folder, tmp_path / "ds")))
    environment = {"NUMBA_CACHE_DIR": tmp_path / "cache", "NUMBA_BOUNDSCHECK": 0, "NUMBA_CPU_NAME": "generic"}
    first, second = (python("-c", script, **environment).split() for _ in range(2))
    assert int(first[0]) > 0
    assert second == ["0", first[1]]
    assert float(python("-c", script).split()[1]) == pytest.approx(float(first[1]), abs=1e-4)


def test_the_cache_notices_damage_and_a_changed_callee_in_another_module(tmp_path, package):
    def run():
        return python("-c", SMALL, cwd=tmp_path, NUMBA_CACHE_DIR=tmp_path / "cache").rsplit(maxsplit=1)

    order, _ = run()
    (entry,) = (tmp_path / "cache").rglob("*.nbc")
    for damaged in (b"", entry.read_bytes()[:-1]):
        entry.write_bytes(damaged)
        assert run() == [order, "1"]
    (package / "rng.py").write_text((package / "rng.py").read_text().replace("counter + 1", "counter + 2"))
    assert run()[0] != order
    assert not entry.exists()


def test_a_cache_is_read_but_not_added_to_where_nothing_can_be_written(tmp_path):
    read_only = "import tempfile, unittest.mock; tempfile.TemporaryFile = unittest.mock.Mock(side_effect=OSError)"
    cache = {"NUMBA_CACHE_DIR": tmp_path / "cache", "XDG_CACHE_HOME": tmp_path, "NUMBA_CPU_NAME": "generic"}
    runs = [python("-c", prelude + SMALL, **cache) for prelude in (read_only, "", read_only)]
    assert runs == [f"{DRAWS} {misses}\n" for misses in (1, 1, 0)]


def test_a_cache_folder_may_stop_being_writable(tmp_path):
    lose = "import shutil; from batchwire.native import kernel_cache; kernel_cache.writable_folder(); "
    lose += f"shutil.rmtree(path := {str(tmp_path / 'c')!r}); open(path, 'w')"
    assert python("-c", lose + SMALL, NUMBA_CACHE_DIR=tmp_path / "c") == f"{DRAWS} 1\n"


def test_a_read_only_install_caches_in_the_users_folder(tmp_path, package):
    for folder in [package, *package.rglob("*/")]:
        (folder / "__pycache__").touch()  # Unlike permissions, this stops root too.
    environment = {"HOME": tmp_path / "home", "XDG_CACHE_HOME": tmp_path / "home" / "cache", "NUMBA_CACHE_DIR": ""}
    assert [python("-c", SMALL, cwd=tmp_path, **environment) for _ in range(2)] == [f"{DRAWS} 1\n", f"{DRAWS} 0\n"]
    assert len(list((tmp_path / "home").rglob("*.nbc"))) == 1


@pytest.mark.slow
def test_eight_ranks_compiling_at_once_leave_one_sound_entry(tmp_path):
    assert python("-c", AT_ONCE, NUMBA_CACHE_DIR=tmp_path).splitlines() == [DRAWS] * 8
    assert [path.suffix for path in tmp_path.rglob("*") if path.is_file()] == [".nbc"]
    assert python("-c", SMALL, NUMBA_CACHE_DIR=tmp_path) == f"{DRAWS} 0\n"


def test_a_child_forked_during_a_compile_can_compile():
    assert python("-c", FORKING) == f"{DRAWS}\n"


@jit.routine
def _doubled(value):
    if value < 0:
        raise KeyError("negative")
    return 2 * value


@pytest.mark.skipif(not numba_is_tested(), reason="this numba compiles routines itself")
def test_a_routine_has_no_machine_code_of_its_own_but_runs_and_raises_in_a_kernel(monkeypatch):
    finalised, finalise = [], codegen.JITCodeLibrary._finalize_specific
    monkeypatch.setattr(
        codegen.JITCodeLibrary, "_finalize_specific", lambda library: finalised.append(library) or finalise(library)
    )
    caller = numba.njit(lambda value: _doubled(value) + 1)
    assert caller(3) == 7
    with pytest.raises(KeyError, match="negative"):
        caller(-1)
    assert finalised
    assert not [library for library in finalised if library.name == "routine"]
    assert "routine" in {library.name for library in caller.overloads[caller.signatures[0]].library._linking_libraries}


def test_the_pixel_kernels_release_the_gil():
    from batchwire.codecs.jpeg_tiles import _splice
    from batchwire.native.targets import copy_rows
    from batchwire.pixels.render import render

    assert all(kernel.targetoptions["nogil"] for kernel in (_splice, copy_rows, render))


def test_collectives_import_neither_numba_nor_pyarrow():
    script = "import sys, batchwire as bw; bw.td_all_gather; print({'numba', 'pyarrow'} & set(sys.modules))"
    assert python("-c", script) == "set()\n"
