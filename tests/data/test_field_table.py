"""A field is one class and its place in the table. Nothing else needs to know its kind."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import batchwire as bw
from batchwire.fields.padded import PaddedField
from batchwire.fields.table import FIELDS, layout_of
from batchwire.schema import Spec
from tests.helpers import pack


@dataclass
class Polyline:
    points: list


class Line(PaddedField):
    kind = "line"
    holds_coordinates = True

    def __init__(self):
        super().__init__("float32", None, math.inf)

    @classmethod
    def of_spec(cls, spec):
        return cls()

    @classmethod
    def inferred(cls, value):
        return cls() if isinstance(value, Polyline) else None

    @classmethod
    def spec_of_array(cls, array, dtype):
        return Spec(cls.kind, dtype, (None, 2)) if array.shape[1:] == (2,) else None

    def capture(self, value, spec):
        return np.asarray(value.points, np.float32).tobytes(), self._spec(torch.float32, (2,))


SAMPLES = [{"line": Polyline([[1, 2]]), "weight": 0.5}, {"line": Polyline([[3, 4], [5, 6]]), "weight": 1.5}]


@pytest.mark.parametrize("packed", [False, True])
def test_a_field_that_is_only_added_to_the_table_is_inferred_stored_and_batched(tmp_path, monkeypatch, packed):
    monkeypatch.setitem(FIELDS, Line.kind, Line)
    data = pack(tmp_path, SAMPLES) if packed else bw.open(SAMPLES)
    assert str(data.schema["line"]) == "line float32 [?, 2]"
    assert data[0]["line"].tolist() == [[1, 2]]
    [loaded] = bw.Loader(data, 2, dtype=torch.float16)
    for batch in (loaded, data[:]):
        assert batch["line"].tolist() == [[[1, 2], [math.inf, math.inf]], [[3, 4], [5, 6]]]
        assert batch["line_length"].tolist() == [1, 2]
    assert (loaded["line"].dtype, loaded["weight"].dtype) == (torch.float32, torch.float16)


def test_a_dataset_with_a_field_that_is_not_in_the_table_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(FIELDS, Line.kind, Line)
        bw.write(tmp_path, SAMPLES, progress=False)
    with pytest.raises(bw.FormatError, match=r"'kind': 'line'.* is not one that this release reads"):
        bw.open(tmp_path)


def test_a_spec_of_an_unknown_kind_gets_no_layout():
    with pytest.raises(bw.SchemaError, match='no field has the kind "line"'):
        layout_of(Spec("line", torch.float32, (None, 2)))
