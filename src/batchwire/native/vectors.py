"""Short float32 vectors for kernels, where LLVM would not vectorise a loop by itself.

They are plain LLVM vectors, which compile for any CPU. Loads and stores check their bounds under
`NUMBA_BOUNDSCHECK=1`, as indexing does.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from batchwire.native.jit import check_index, intrinsic


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"FloatVector{count}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(ir.FloatType(), kind.count))


def _vector_pointer(context: Any, builder: Any, kind: Any, array: Any, at: Any, count: int) -> Any:
    array = context.make_array(kind)(context, builder, array)
    for index in (at, builder.add(at, at.type(count - 1))):
        check_index(context, builder, index, array.nitems)
    vector = ir.VectorType(context.get_data_type(kind.dtype), count)
    return builder.bitcast(builder.gep(array.data, [at]), vector.as_pointer())


@intrinsic
def zeros(_: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_value_type(signature.return_type)(None)

    return _Vector(count.literal_value)(count), generate


@intrinsic
def add_weighted(_: Any, total: Any, array: Any, at: Any, weight: Any) -> Any:
    """`total + weight * array[at : at + len(total)]`, for a contiguous array of uint8 or float32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = args[0].type
        values = builder.load(_vector_pointer(context, builder, array, args[1], args[2], total.count), align=1)
        if array.dtype == types.uint8:
            values = builder.uitofp(values, vector)
        first = builder.insert_element(vector(None), args[3], ir.IntType(32)(0))
        weights = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), total.count)(None))
        prototype = ir.FunctionType(vector, [vector] * 3)
        fma = builder.module.declare_intrinsic(f"llvm.fmuladd.v{total.count}f32", fnty=prototype)
        return builder.call(fma, [values, weights, args[0]])

    return total(total, array, types.int64, types.float32), generate


@intrinsic
def store(_: Any, array: Any, at: Any, values: Any) -> Any:
    """`array[at : at + len(values)] = values`, for a contiguous array of float32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _vector_pointer(context, builder, array, args[0], args[1], values.count), align=1)

    return types.void(array, types.int64, values), generate
