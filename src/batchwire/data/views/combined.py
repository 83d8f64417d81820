"""The view for `Dataset.combine`: several keys as one vector."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch

from batchwire.data.class_names import keyed_names
from batchwire.data.source import Source, with_sizes
from batchwire.data.views.view import View
from batchwire.dtypes import as_dtype, dtype_name, to_numpy
from batchwire.errors import SchemaError
from batchwire.fields.table import layout_of
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs, array_refs
from batchwire.schema import Key, Spec, clash, key_name, key_names, keys_under


class Combined(View):
    """`vectors` maps each new key to the keys that it takes the place of. The new keys come first."""

    def __init__(self, inner: Source, vectors: Mapping[Key, Sequence[Key]], dtype: torch.dtype | None) -> None:
        super().__init__(inner)
        self._members = {
            key: [leaf for member in members for leaf in keys_under(member, inner.specs, "combine")]
            for key, members in vectors.items()
        }
        used = set(self.inner_keys(vectors))
        self._kept = [key for key in inner.specs if key not in used]
        for key in vectors:
            if clash(key, [*self._kept, *(other for other in vectors if other != key)]):
                raise SchemaError(f"combine: {key_name(key)} is a key already. Give the vector another name")
        self.specs = {key: self._spec(key, dtype) for key in vectors} | {key: inner.specs[key] for key in self._kept}
        if not used.isdisjoint(self.label_names):
            self.classes, self.label_names = keyed_names(self.label_names, self._kept)

    def _spec(self, key: Key, dtype: torch.dtype | None) -> Spec:
        specs = [self.inner.specs[member] for member in self._members[key]]
        if not specs:
            raise SchemaError(f"combine: {key_name(key)} has no keys. Name at least one")
        unfit = [member for member, spec in zip(self._members[key], specs, strict=True) if not layout_of(spec).is_fixed]
        if unfit:
            raise SchemaError(
                f"combine takes numbers and arrays, unlike {key_names(unfit)}. Leave that out, or number text with "
                "batchwire.open(..., categories=)"
            )
        if dtype is not None and not dtype.is_complex and any(spec.dtype.is_complex for spec in specs):
            raise SchemaError(
                f"combine: {key_name(key)} has complex numbers, which {dtype_name(dtype)} cannot hold. "
                "Give a complex dtype, or none"
            )
        return Spec("array", dtype or _widest(specs), (sum(math.prod(spec.dims) for spec in specs),))

    def inner_keys(self, keys: Iterable[Key]) -> Iterable[Key]:
        return list(dict.fromkeys(member for key in keys for member in self._members.get(key, [key])))

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        wanted = list(keys)
        found = self.inner.read(rows, self.inner_keys(wanted))
        return {key: self._vectors(key, found, len(rows)) if key in self._members else found[key] for key in wanted}

    def _vectors(self, key: Key, found: Mapping[Key, Refs], rows: int) -> Refs:
        parts = []
        for member in self._members[key]:
            spec = self.inner.specs[member]
            values = layout_of(spec).gather(found[member])
            parts.append(_cast(values.view(rows, math.prod(spec.dims)), self.specs[key].dtype, member))
        return array_refs(to_numpy(torch.cat(parts, 1)))

    def sample(self, row: int) -> dict[Key, object]:
        return self._inner_sample(row, self._members)

    def identity(self) -> bytes:
        made = [(key, members, str(self.specs[key])) for key, members in self._members.items()]
        return self.inner.identity() + json.dumps(made).encode()

    def measured_specs(self) -> dict[Key, Spec]:
        return with_sizes(self.specs, self.inner.measured_specs())


def _cast(values: torch.Tensor, dtype: torch.dtype, key: Key) -> torch.Tensor:
    """Floats may round. Any other change of a value, such as 300 to a uint8, is refused."""
    cast = values.to(dtype)
    if dtype == values.dtype or dtype in (torch.float64, torch.complex128):
        return cast
    if dtype.is_floating_point or dtype.is_complex:
        is_lost = ~cast.to(torch.complex128).isfinite() & values.to(torch.complex128).isfinite()
    else:  # Wrapping round and back restores a value, and large integers are equal as floats: so both are compared.
        is_lost = (cast.to(values.dtype) != values) | (cast.double() != values.double())
        if values.is_floating_point() and dtype != torch.bool:  # Arm casts 2.0**63 to 2**63 - 1, which rounds back.
            is_lost |= values.double() >= float(torch.iinfo(dtype).max + 1)
    if is_lost.any():
        reason = f"{dtype_name(dtype)} cannot hold {values[is_lost][0].item()}. Give combine another dtype, or none"
        raise SchemaError(reason).at(key=key)
    return cast


def _widest(specs: Sequence[Spec]) -> torch.dtype:
    """NumPy's promotion, since torch's would round int64 to float32."""
    dtypes = {spec.dtype for spec in specs}
    if len(dtypes) == 1:
        return dtypes.pop()
    names = (dtype_name(dtype) for dtype in dtypes)
    return as_dtype(np.result_type(*(name if name in np.sctypeDict else "float32" for name in names)))
