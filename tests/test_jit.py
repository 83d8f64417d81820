import shutil

import pytest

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
from batchwire.loading.order import Order, permuted
import numpy as np
print(Order(9, True, 0, None, None, None).of(0)(np.arange(9)).tolist(), sum(permuted.stats.cache_misses.values()))
"""


def test_a_second_process_compiles_nothing_and_a_generic_cpu_gives_the_same_batch(tiled, tmp_path):
    script = COUNTING.format(path=str(shutil.copytree(tiled._source._folder, tmp_path / "ds")))
    environment = {"NUMBA_CACHE_DIR": tmp_path / "cache", "NUMBA_BOUNDSCHECK": 0, "NUMBA_CPU_NAME": "generic"}
    first, second = (python("-c", script, **environment).split() for _ in range(2))
    assert int(first[0]) > 0
    assert second == ["0", first[1]]
    assert float(python("-c", script).split()[1]) == pytest.approx(float(first[1]), abs=1e-4)


def test_the_cache_notices_damage_and_a_changed_callee_in_another_module(tmp_path):
    package = shutil.copytree(
        ROOT / "src/batchwire", tmp_path / "batchwire", ignore=shutil.ignore_patterns("__pycache__")
    )

    def run():
        return python("-c", SMALL, cwd=tmp_path, NUMBA_CACHE_DIR=tmp_path / "cache").rsplit(maxsplit=1)

    order, _ = run()
    (entry,) = (tmp_path / "cache").rglob("*.nbc")
    entry.write_bytes(entry.read_bytes()[:-1])
    assert run() == [order, "1"]
    (package / "rng.py").write_text((package / "rng.py").read_text().replace("counter + 1", "counter + 2"))
    assert run()[0] != order
    assert not entry.exists()


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    environment = {
        "NUMBA_CACHE_DIR": tmp_path / "file" / "cache",
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    assert python("-c", SMALL, **environment).endswith("] 1\n")


def test_the_pixel_kernels_release_the_gil():
    from batchwire.data.tiles import _splice
    from batchwire.memory import copy_rows
    from batchwire.stages.render import render

    assert all(kernel.targetoptions["nogil"] for kernel in (_splice, copy_rows, render))


def test_collectives_import_neither_numba_nor_pyarrow():
    script = "import sys, batchwire as bw; bw.td_all_gather; print({'numba', 'pyarrow'} & set(sys.modules))"
    assert python("-c", script) == "set()\n"
