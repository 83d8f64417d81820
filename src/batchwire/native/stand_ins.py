"""Intrinsics that stand in for `min`, `max`, `int`, `np.empty` and `np.zeros` in kernels, with the same results.

numba writes those in Python, and runs its whole compiler on them for each combination of types. A first batch meets
about thirty combinations. An intrinsic is a few instructions, written where it is called.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types

_ALIGNMENT = 32  # As numba's own arrays have.
_SCALARS = (types.Integer, types.Float, types.Boolean)


def _extreme(beats: Callable[[Any, Any], bool]) -> Any:
    def extreme(typing: Any, first: Any, second: Any) -> Any:
        if not (isinstance(first, _SCALARS) and isinstance(second, _SCALARS)):
            return None
        common = typing.unify_types(first, second)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            compare = context.get_function(beats, types.boolean(common, common))
            return builder.select(compare(builder, (args[1], args[0])), args[1], args[0])

        return common(common, common), generate

    return extending.intrinsic(extreme)


def _integer(_: Any, value: Any) -> Any:
    if not isinstance(value, _SCALARS):
        return None
    result = value if isinstance(value, types.Integer) else types.intp
    return result(value), lambda context, builder, signature, args: context.cast(builder, args[0], value, result)


def _allocator(zeroed: bool) -> Any:
    def allocate(_: Any, shape: Any, dtype: Any) -> Any:
        sides = tuple(shape) if isinstance(shape, types.BaseTuple) else (shape,)
        if not all(isinstance(side, types.Integer) for side in sides):
            return None
        result = types.Array(dtype.dtype, len(sides), "C")

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = [args[0]] if sides == (shape,) else [builder.extract_value(args[0], i) for i in range(len(sides))]
            lengths = [context.cast(builder, *side, types.intp) for side in zip(values, sides, strict=True)]
            return _new_array(context, builder, result, lengths, zeroed)

        return result(shape, dtype), generate

    return extending.intrinsic(allocate)


def _new_array(context: Any, builder: Any, kind: Any, lengths: list[Any], zeroed: bool) -> Any:
    array = context.make_array(kind)(context, builder)
    nbytes = itemsize = context.get_constant(types.intp, context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    strides: list[Any] = []
    impossible = ir.IntType(1)(0)
    for length in reversed(lengths):
        strides.insert(0, nbytes)
        product = builder.smul_with_overflow(nbytes, length)
        nbytes, overflow = builder.extract_value(product, 0), builder.extract_value(product, 1)
        impossible = builder.or_(impossible, builder.or_(overflow, builder.icmp_signed("<", length, length.type(0))))
    with builder.if_then(impossible, likely=False):
        context.call_conv.return_user_exc(builder, ValueError, ("an array's size is negative or too big",))
    owner = context.nrt.meminfo_alloc_aligned(builder, nbytes, _ALIGNMENT)
    start = context.nrt.meminfo_data(builder, owner)
    if zeroed:
        memset = builder.module.declare_intrinsic("llvm.memset", [start.type, nbytes.type])
        builder.call(memset, [start, ir.IntType(8)(0), nbytes, ir.IntType(1)(0)])
    data = builder.bitcast(start, array.data.type)
    context.populate_array(array, data=data, shape=lengths, strides=strides, itemsize=itemsize, meminfo=owner)
    return array._getvalue()


STAND_INS: list[tuple[object, int, Any]] = [
    (min, 2, _extreme(operator.lt)),
    (max, 2, _extreme(operator.gt)),
    (int, 1, extending.intrinsic(_integer)),
    (np.empty, 2, _allocator(zeroed=False)),
    (np.zeros, 2, _allocator(zeroed=True)),
]
"""Each function, the number of positional arguments of the calls to replace, and what they call instead."""
