"""float32 values as the bits of each dtype that kernels write. numba has no half-precision arrays."""

from typing import Any

import numpy as np
import torch
from numba import types

from batchwire.native.jit import intrinsic

ELEMENTS: dict[torch.dtype, Any] = {
    torch.uint8: np.uint8,
    torch.float32: np.float32,
    torch.bfloat16: np.uint16,
    torch.float16: np.int16,
}
"""The array type that stands for each dtype. They differ, so that the type alone picks the conversion."""


def _bfloat16(builder: Any, value: Any, i32: Any) -> Any:
    bits = builder.bitcast(value, i32)
    odd = builder.and_(builder.lshr(bits, i32(16)), i32(1))
    return builder.lshr(builder.add(builder.add(bits, odd), i32(0x7FFF)), i32(16))


def _float16(builder: Any, value: Any, i32: Any) -> Any:
    """In integer steps that vectorise. LLVM's own conversion crashes where the CPU lacks the instruction."""
    bits = builder.bitcast(value, i32)
    magnitude = builder.and_(bits, i32(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(magnitude, i32(13)), i32(1))
    normal = builder.lshr(builder.add(builder.add(magnitude, odd), i32(0xFFF - (112 << 23))), i32(13))
    capped = builder.select(builder.icmp_signed("<", normal, i32(0x7C00)), normal, i32(0x7C00))  # infinity
    # Adding 0.5 makes the hardware round to a multiple of 2**-24, which is a subnormal half's last place.
    shifted = builder.fadd(builder.bitcast(magnitude, value.type), value.type(0.5))
    subnormal = builder.sub(builder.bitcast(shifted, i32), i32(0x3F000000))
    half = builder.select(builder.icmp_signed("<", magnitude, i32(113 << 23)), subnormal, capped)
    return builder.or_(half, builder.and_(builder.lshr(bits, i32(16)), i32(0x8000)))


@intrinsic
def narrow(_: Any, value: Any, like: Any) -> Any:
    """A float32 that is not NaN as an element of the array `like`, rounded to nearest even as in torch."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element, i32 = context.get_value_type(like.dtype), context.get_value_type(types.int32)
        if like.dtype == types.float32:
            return args[0]
        if like.dtype == types.uint8:
            return builder.trunc(builder.fptosi(args[0], i32), element)
        convert = _bfloat16 if like.dtype == types.uint16 else _float16
        return builder.trunc(convert(builder, args[0], i32), element)

    return like.dtype(types.float32, like), generate
