"""What each op means for each dtype."""

import functools
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.distributed as dist

from batchwire.collectives.structure import CACHE_SIZE, Path, Structure, path_name, rule_for, rules_of
from batchwire.dtypes import dtype_name
from batchwire.errors import SchemaError

Op: TypeAlias = "str | dist.ReduceOp | dist.ReduceOp.RedOpType"
OpLike: TypeAlias = "Op | Mapping[Any, Op]"

_COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "mean": torch.add,
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}
BACKEND_OPS = {
    "mean": dist.ReduceOp.SUM,
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}
_ALIASES = {"avg": "mean", "product": "prod"}
_OPAQUE = re.compile(r"bits|float4|u?int[1-7]$")
_SIGN_BIT = -(1 << 63)


def with_ops(structure: Structure, op: OpLike) -> Structure:
    """Returns the structure with an op for each leaf, or raises if a tensor has none that suits it."""
    return _with_ops(structure, tuple([(path, _op_name(rule)) for path, rule in rules_of(op)]))


def require_no_plain_sums(structure: Structure, leaves: Sequence[Any]) -> None:
    """Refuses to sum or multiply a number that is not a tensor.

    Such a value is kept if all ranks have the same. That is its mean, min and max, but not its sum or product.
    """
    for node, leaf in zip(structure.values, leaves, strict=True):
        value = leaf if node.kind == "constant" else getattr(leaf, "data", None)
        if (
            node.op in ("sum", "prod")
            and isinstance(value, numbers.Number | np.ndarray)
            and not isinstance(value, bool)
        ):
            raise SchemaError(
                f'{path_name(node.path)} is not a tensor, so it has no "{node.op}"; wrap it in torch.tensor'
            )


def result_dtype(dtype: torch.dtype, op: str) -> torch.dtype:
    if dtype.is_floating_point or dtype.is_complex or op in ("min", "max"):
        return dtype
    if op == "mean":
        return torch.float64
    return dtype if dtype == torch.uint64 else torch.int64


@functools.lru_cache(CACHE_SIZE)
def result_structure(structure: Structure) -> Structure:
    """Returns a structure that has ops, with the dtypes that they give."""
    nodes = structure.nodes.values()
    return Structure(n._replace(dtype=result_dtype(n.dtype, n.op)) if n.kind == "tensor" else n for n in nodes)


def working_dtype(dtype: torch.dtype, op: str) -> torch.dtype:
    """Returns the dtype in which values are combined."""
    if dtype.is_complex:
        return torch.complex64 if dtype.itemsize < 8 else dtype
    if dtype.is_floating_point:
        return torch.float32 if dtype.itemsize < 4 else dtype
    if op in ("min", "max") and (dtype.is_signed or dtype.itemsize == 1):
        return dtype
    return torch.float64 if op == "mean" else torch.int64  # torch has no arithmetic on wide unsigned types


def fold(
    parts: Sequence[torch.Tensor], op: str, weights: Sequence[float], out: torch.Tensor | None = None
) -> torch.Tensor:
    """Combines one tensor from each rank into a new tensor or into `out`, which may be one of them.

    Every operation is elementwise and in rank order, so the bits do not depend on which rank does the work.
    """
    first = parts[0]
    working = working_dtype(first.dtype, op)
    if out is None:
        out = torch.empty(first.shape, dtype=result_dtype(first.dtype, op), device=first.device)
    overwrites_part = len(parts) > 2 and any(part.data_ptr() == out.data_ptr() for part in parts[2:])
    total = out if out.dtype == working and not overwrites_part else out.new_empty(out.shape, dtype=working)
    # As int64, the upper half of uint64 sorts first. Flipping the sign bit restores the order.
    flip = first.dtype == torch.uint64 and op in ("min", "max")
    if op == "mean":
        # A rank of weight 0 often holds NaN, the mean of an empty batch, so it is left out.
        weighted = zip(parts, weights, strict=True)
        terms = (p.to(working) if w == 1 else p.to(working) * w for p, w in weighted if w)
    else:
        terms = (part.to(working) ^ _SIGN_BIT if flip else part.to(working) for part in parts)
    running = next(terms, None)
    if running is None:
        return out.fill_(math.nan)
    for term in terms:
        running = _COMBINE[op](running, term, out=total)
    if op == "mean":
        running = torch.div(running, math.fsum(weights), out=total)
    return out if running is out else out.copy_(running ^ _SIGN_BIT if flip else running)


def backend_can(dtype: torch.dtype, op: str) -> bool:
    """Whether a backend's reduction serves. It would multiply real and imaginary parts separately."""
    return not (dtype.is_complex and op == "prod")


def backend_dtype(dtype: torch.dtype, op: str) -> torch.dtype:
    """Returns the working dtype, or a wider one where backends lack that."""
    working = working_dtype(dtype, op)
    return {torch.bool: torch.uint8, torch.int16: torch.int32}.get(working, working)


def to_terms(values: torch.Tensor, dtype: torch.dtype, op: str, weight: float) -> torch.Tensor:
    """Changes flat values in place, so that a backend's reduction gives the op's answer, and returns the view for it.

    The values were of `dtype`, and are of its `backend_dtype`.
    """
    if op in ("min", "max") and dtype.is_floating_point:
        # A backend's min and max drop or keep a NaN by the rank that holds it. The extreme integers read as NaN.
        missing, keys = values.isnan(), _flip_negatives(values)
        return keys.masked_fill_(missing, getattr(torch.iinfo(keys.dtype), op))
    if op in ("min", "max") and dtype == torch.uint64:
        values ^= _SIGN_BIT
    elif op == "mean" and not weight:
        values.zero_()
    elif op == "mean" and weight != 1:
        values *= weight
    return torch.view_as_real(values).view(-1) if dtype.is_complex else values


def from_terms(values: torch.Tensor, dtype: torch.dtype, op: str, total_weight: float) -> None:
    """Turns what a backend made of the ranks' `to_terms` into the result, in place."""
    if op == "mean":
        values /= total_weight
    elif op in ("min", "max") and dtype.is_floating_point:
        _flip_negatives(values)
    elif op in ("min", "max") and dtype == torch.uint64:
        values ^= _SIGN_BIT


def _flip_negatives(floats: torch.Tensor) -> torch.Tensor:
    """Changes floats in place into integers of the same order, and returns those. Doing so twice undoes it."""
    keys = floats.view(torch.int32 if floats.itemsize == 4 else torch.int64)
    keys ^= (keys >> (8 * keys.itemsize - 1)) & torch.iinfo(keys.dtype).max
    return keys


def _op_name(op: Any) -> str:
    name = op if isinstance(op, str) else getattr(getattr(op, "op", op), "name", "")
    name = _ALIASES.get(name.lower(), name.lower())
    if name not in _COMBINE:
        raise ValueError(f'op must be "mean", "sum", "prod", "min", "max" or such a ReduceOp, not {op!r}')
    return name


@functools.lru_cache(CACHE_SIZE)
def _with_ops(structure: Structure, rules: tuple[tuple[Path, str], ...]) -> Structure:
    ops = dict(rules)
    for path in ops:
        if path not in structure.nodes:
            raise SchemaError(f"op names {path_name(path)}, which is not in the input; remove it from op")
    nodes = dict(structure.nodes)
    for node in structure.values:
        nodes[node.path] = node._replace(op=rule_for(node.path, ops) or "")
    for node in structure.tensors:
        op = rule_for(node.path, ops)
        if op is None:
            raise SchemaError(f"op has no entry for {path_name(node.path)}; add one, or exclude the key")
        found = f"{path_name(node.path)} is {dtype_name(node.dtype)}"
        if _OPAQUE.match(dtype_name(node.dtype)):
            raise SchemaError(f"{found}, on which torch has no arithmetic; convert it, or exclude the key")
        if node.dtype.is_complex and op in ("min", "max"):
            raise SchemaError(f'{found}, which has no "{op}"; give this key another op')
        nodes[node.path] = node._replace(op=op)
    return Structure(nodes.values())
