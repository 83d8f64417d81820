"""Kernels give right results when a private name of numba is gone, or means something else."""

import os

import numba
import numpy as np
import pytest

from batchwire.native import vectors
from batchwire.native.memory import address_of, array_at
from tests.helpers import python

# numba uses these names itself, so they cannot be deleted. Its source is edited as it is imported.
EDITING = """
import importlib.machinery, re, sys
loader, edits = importlib.machinery.SourceFileLoader, []
unedited = loader.get_code
def get_code(self, name):
    if name.startswith("numba."):
        source = self.get_source(name)
        source, count = re.subn({pattern!r}, {replacement!r}, source) if {word!r} in source else (source, 0)
        if count:
            edits.append(name)
            return compile(source, self.path, "exec")
    return unedited(self, name)
loader.get_code = get_code
import numba
assert edits
"""

KERNELS = """
import numpy as np
from batchwire.native import jit, memory
from batchwire import rng

@jit.routine
def checked(value):
    if value < 0:
        raise KeyError("negative")
    return rng.bits(0, value)

@jit.kernel
def draw(counter):
    drawn, copied = np.empty(1, np.uint64), np.empty(1, np.uint64)
    drawn[0] = checked(counter)
    memory.prefetch(memory.address_of(drawn))
    memory.copy(copied, 0, memory.address_of(drawn), 8)
    memory.keep_until_here(drawn)
    return copied[0]

try:
    draw(-1)
except KeyError:
    print(draw(0))
"""
FIRST = 0xE220A8397B1DCDAF  # SplitMix64's first output for seed 0.

RENAMED = """
    _cache _rebuild _reduce load_overload save_overload Compiler JITCodeLibrary set_env rtsys IRProcessing
    _optimize_functions _function_pass_manager _pass_builder
    _optimize_final_module _finalize_final_module _finalized global_compiler_lock no_cfunc_wrapper CPUTargetOptions
    raw_memcpy get_or_insert_function voidptr_t get_dummy_value
""".split()  # noqa: SIM905
CHANGES = {name: (name, rf"\b{name}\b", f"{name}_moved") for name in RENAMED} | {
    "the compiler's arguments": (
        "pipeline_class",
        r"(__init__\(self, |pipeline_class\(|Compiler\()(typingctx, targetctx|tyctx, tgctx), (library|None),",
        r"\1\3, \2,",
    ),
    "the library's arguments": (
        "_library_class",
        r'(__init__\((?:self, )?|_library_class\()(codegen(?:: "CPUCodegen")?|self(?=, name, \*)), (name(?:: str)?)',
        r"\1\3, \2",
    ),
}


def run_kernels(folder, prelude):
    (folder / "kernels.py").write_text(KERNELS)
    return int(python("-c", f"{prelude}\nimport kernels", cwd=folder, NUMBA_CACHE_DIR=folder / "cache"))


def editing(change):
    word, pattern, replacement = CHANGES[change]
    return EDITING.format(word=word, pattern=pattern, replacement=replacement)


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_kernels_run_after_a_change_in_numba_and_write_none_of_its_own_cache_files(tmp_path, change):
    assert run_kernels(tmp_path, editing(change)) == FIRST
    assert not list(tmp_path.rglob("*.nbi"))


def test_kernels_run_when_numbas_private_modules_have_all_moved(tmp_path):
    hiding = """
import importlib, sys, numba
numba.njit(lambda: None)()
hidden = "caching cgutils codegen compiler compiler_lock cpu serialize".split()
modules = {name: importlib.import_module(f"numba.core.{name}") for name in hidden}
for name in hidden:
    sys.modules[f"numba.core.{name}"] = None
    delattr(numba.core, name)
import batchwire.native.memory, batchwire.rng
for name, module in modules.items():
    sys.modules[f"numba.core.{name}"] = module
    setattr(numba.core, name, module)
"""
    assert run_kernels(tmp_path, hiding) == FIRST


def test_a_newer_numba_compiles_routines_itself_and_keeps_the_cache(tmp_path):
    newer = "import numba; numba.__version__ = '1.0.0'; "
    newer += "from batchwire.native.pipelines import pipelines; assert not any(pipelines())"
    assert run_kernels(tmp_path, newer) == FIRST
    assert len(list(tmp_path.rglob("kernels.draw-*.nbc"))) == 1


@pytest.mark.skipif(os.environ.get("NUMBA_BOUNDSCHECK") != "1", reason="needs the bounds checks")
def test_the_bounds_check_sees_indices_and_vectors_but_no_address():
    index = numba.njit(lambda array, count, at: array_at(address_of(array), count, np.float32)[at])
    store = numba.njit(lambda array, at: vectors.store(array, at, vectors.zeros(4)))
    memory = np.arange(8, dtype=np.float32)
    half = memory[:4]
    for access in (lambda: index(half, 4, 4), lambda: store(half, 1)):
        with pytest.raises(IndexError):
            access()
    assert index(half, 8, 7) == 7
