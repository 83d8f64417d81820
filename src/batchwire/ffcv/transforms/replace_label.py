"""Relabelling chosen samples."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchwire.errors import PlanError
from batchwire.ffcv.chain import Chain
from batchwire.ffcv.pipeline.operation import Operation
from batchwire.ffcv.rows import EditRows
from batchwire.fields.numbers import with_dtype
from batchwire.loading.sampling.order import checked_rows


@dataclass(eq=False)
class ReplaceLabel(Operation):
    """Gives the rows of the dataset that are in `indices` the label `new_label`."""

    indices: Sequence[int]
    new_label: int

    def _extend(self, chain: Chain) -> None:
        label, dtype = with_dtype(np.asarray(self.new_label).tolist(), chain.stored.dtype)
        if dtype != chain.stored.dtype:
            raise PlanError(f"the field is {chain.stored}, which cannot hold new_label={self.new_label!r}")
        function = functools.partial(np.copyto, src=label)
        chain.add_stage(
            EditRows("ReplaceLabel", function, checked_rows("indices", self.indices, chain.rows), chain.key)
        )
