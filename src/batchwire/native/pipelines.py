"""numba's compiler, without the work that kernels and routines have no use for.

It rests on private names of numba. Where one is missing or has changed, or the release is newer than those that were
tested, numba's stock pipeline compiles the same code, more slowly.
"""

import functools
import inspect
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from llvmlite import binding as llvm
from numba import types

from batchwire.native.internals import numba_is_tested, private
from batchwire.native.stand_ins import STAND_INS

_LIBRARY_NAMES = ("_optimize_functions", "_optimize_final_module", "_finalize_final_module", "_finalized", "codegen")
_CODEGEN_NAMES = ("set_env", "_function_pass_manager", "_pass_builder")
_NEEDED = {
    "compiler_machinery": ("FunctionPass", "register_pass"),
    "untyped_passes": ("IRProcessing",),
    "ir": ("Assign", "Expr", "Global"),
    "ir_utils": ("get_definition", "guard"),
}
_UNUSED_PASSES = {
    *("with_lifting", "inline_closure_likes", "make_function_op_code_to_jit_function", "inline_inlinables"),
    *("find_literally", "literal_unroll", "LiteralPropagation", "nopython_rewrites", "annotate_types"),
}
"""They serve `with`, inner functions, comprehensions, `literally`, `isinstance`, array expressions and reports."""


class Pipelines(NamedTuple):
    """Values for numba's `pipeline_class`. None is its own."""

    kernel: type | None = None
    brief_kernel: type | None = None
    routine: type | None = None


@functools.cache
def pipelines() -> Pipelines:
    compiler, library = private("compiler", "Compiler"), private("codegen", "JITCodeLibrary")
    names = {name: private(module, name) for module, names in _NEEDED.items() for name in names}
    if not (
        numba_is_tested()
        and all(names.values())
        and compiler is not None
        and list(inspect.signature(compiler).parameters)[:3] == ["typingctx", "targetctx", "library"]
        and all(hasattr(library, name) for name in _LIBRARY_NAMES)
        and list(inspect.signature(library).parameters) == ["codegen", "name"]
        and all(hasattr(private("codegen", "JITCPUCodegen"), name) for name in _CODEGEN_NAMES)
    ):
        return Pipelines()
    core = SimpleNamespace(**names)

    @core.register_pass(mutates_CFG=False, analysis_only=False)
    class UseStandIns(core.FunctionPass):  # type: ignore[misc,name-defined]
        _name = "batchwire_stand_ins"

        def __init__(self) -> None:
            super().__init__()

        def run_pass(self, state: Any) -> bool:
            _use_stand_ins(core, state.func_ir)
            return True

    class ForRunning(library):  # type: ignore[misc,valid-type]
        """A kernel's code."""

        unrolls_loops = True

        def add_ir_module(self, module: Any) -> None:
            if module.name == "wrapper":  # It unpacks Python's arguments: much code, and no loop.
                for function in _defined_in(module):
                    function.attributes.update({"noinline", "optnone"})
            super().add_ir_module(module)

        def _optimize_functions(self, module: Any) -> None:
            module.data_layout = str(self._codegen.target_data)
            if module.name != "wrapper":
                for function in _defined_in(module):
                    passes, builder = self.function_passes()
                    passes.run(function, builder)

        def function_passes(self) -> Any:
            """numba's own. With fewer, the loops over pixels come out slower."""
            return self._codegen._function_pass_manager()

        def _optimize_final_module(self) -> None:
            """One round of passes, where numba has two. Interleaving vectorised loops would double the code."""
            tuning = llvm.create_pipeline_tuning_options(speed_level=2)
            tuning.loop_vectorization, tuning.loop_unrolling = True, self.unrolls_loops
            tuning.loop_interleaving = tuning.slp_vectorization = False
            builder = llvm.create_pass_builder(self._codegen._tm, tuning)
            passes = builder.getModulePassManager()
            passes.add_refprune_pass()
            passes.run(self._final_module, builder)

    class ForBookkeeping(ForRunning):
        """A brief kernel's code."""

        unrolls_loops = False

        def function_passes(self) -> Any:
            """Enough to remove most of the counting of references."""
            passes = llvm.create_new_function_pass_manager()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.add_instruction_combine_pass()
            passes.add_refprune_pass()
            return passes, self._codegen._pass_builder()

    class ForLinking(ForRunning):
        """Code that only ever runs inside a kernel, and is optimised there.

        numba would also optimise it and make machine code of it by itself, again at each depth of calls.
        """

        def _optimize_final_module(self) -> None:
            pass

        def _finalize_final_module(self) -> None:
            self._finalized = True

        @property
        def codegen(self) -> object:
            """There is no machine code to give an environment to. Only Python objects need one."""
            return SimpleNamespace(set_env=lambda *_: None)

    def compiler_into(kind: type, name: str) -> type:
        class Compiler(compiler):  # type: ignore[misc,valid-type]
            def __init__(self, typing: Any, target: Any, _: Any, *rest: Any, **named: Any) -> None:
                code = kind(target.codegen(), name)
                code.enable_object_caching()
                typing = _Typing(typing)
                # For each size that it is asked, numba has LLVM parse a module.
                target = target.subtarget(typing_context=typing, get_abi_sizeof=functools.cache(target.get_abi_sizeof))
                super().__init__(typing, target, code, *rest, **named)

            def define_pipelines(self) -> list[Any]:
                (passes,) = super().define_pipelines()
                passes.passes[:] = [entry for entry in passes.passes if entry[0].name() not in _UNUSED_PASSES]
                passes.add_pass_after(UseStandIns, core.IRProcessing)
                passes.finalize()
                return [passes]

        return Compiler

    return Pipelines(
        compiler_into(ForRunning, "kernel"),
        compiler_into(ForBookkeeping, "kernel"),
        compiler_into(ForLinking, "routine"),
    )


def _defined_in(module: Any) -> list[Any]:
    return [function for function in module.functions if not function.is_declaration]


class _Operator(types.Function):  # type: ignore[misc]
    """The type of `+`, `[]` and the like. numba's own searches hundreds of signatures, several times for each use."""

    def __init__(self, templates: Any) -> None:
        super().__init__(templates)
        self._found: dict[object, object] = {}

    def get_call_type(self, context: Any, args: Any, named: Any) -> object:
        key = (tuple(args), tuple(dict(named).items()))
        if key not in self._found:
            self._found[key] = super().get_call_type(context, args, named)
        return self._found[key]


class _Typing:
    """numba's typing context, which remembers the types of functions and the signatures of operators."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def resolve_value_type(self, value: object) -> object:
        if isinstance(value, FunctionType | BuiltinFunctionType | type):
            return _type_of_function(self._stock, value)
        return self._stock.resolve_value_type(value)


@functools.cache
def _type_of_function(typing: Any, function: Callable[..., Any]) -> object:
    """numba raises and formats an error on its way to each of these."""
    found = typing.resolve_value_type(function)
    return _Operator(found.templates) if type(found) is types.Function and function.__module__ == "_operator" else found


def _use_stand_ins(core: SimpleNamespace, function: Any) -> None:
    """Points each call that has a stand-in to that. `function` is in numba's IR."""

    def value_of(variable: Any) -> object:
        """What a variable holds, if that is a global or a module's attribute."""
        definition = core.guard(core.get_definition, function, variable)
        if isinstance(definition, core.Global):
            return definition.value
        if isinstance(definition, core.Expr) and definition.op == "getattr":
            owner = value_of(definition.value)
            return getattr(owner, definition.attr, None) if isinstance(owner, ModuleType) else None
        return None

    for block in function.blocks.values():
        for statement in list(block.find_insts(core.Assign)):
            call = statement.value
            if not isinstance(call, core.Expr) or call.op != "call" or call.kws or call.vararg:
                continue
            callee = value_of(call.func)
            for original, count, stand_in in STAND_INS:
                if callee is original and len(call.args) == count:
                    call.func = block.scope.redefine("$stand_in", call.loc)
                    found = core.Global(original.__name__, stand_in, call.loc)  # type: ignore[attr-defined]
                    block.body.insert(block.body.index(statement), core.Assign(found, call.func, call.loc))
                    function._definitions[call.func.name].append(found)
