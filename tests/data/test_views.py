"""A view that states only its mapping of rows gets everything else right."""

import numpy as np
import pyarrow as pa
import pytest

import batchwire as bw
from batchwire.data.dataset import Dataset
from batchwire.data.opening import open_source
from batchwire.data.source import ReadAhead
from batchwire.data.sources.tensors import TensorSource
from batchwire.data.views.view import View
from tests.helpers import numbers


class EveryThird(View):
    def __len__(self):
        return (len(self.inner) + 2) // 3

    def inner_rows(self, rows):
        return 3 * rows


class InParts(TensorSource, ReadAhead):
    def __init__(self, sizes):
        super().__init__(numbers(sum(sizes)))
        self.sizes, self.announced = sizes, []

    @property
    def read_ahead(self):
        return self

    def parts(self):
        return np.array([[size, 100] for size in self.sizes])

    def will_read(self, spans, keys):
        self.announced += spans.tolist()


@pytest.mark.parametrize("sizes", [[1], [3, 3], [1, 1, 1, 7], [10, 2, 12], [5] * 13])
def test_each_part_has_the_rows_that_come_from_it(sizes):
    part_of_row = np.repeat(np.arange(len(sizes)), sizes)
    expected = np.bincount(part_of_row[::3], minlength=len(sizes))
    assert EveryThird(InParts(sizes)).read_ahead.parts()[:, 0].tolist() == expected.tolist()


def test_rows_are_announced_by_their_inner_numbers_unless_the_order_changes():
    view = EveryThird(InParts([10, 10]))
    view.read_ahead.will_read(np.array([[1, 4]]), view.specs)
    view.keeps_order = False
    view.read_ahead.will_read(np.array([[4, 6]]), view.specs)
    assert view.inner.announced == [[3, 10]]
    assert view.read_ahead.parts() is None


def test_faults_are_found_and_named_through_the_mapping():
    view = EveryThird(open_source(pa.table({"x": [0, None, 2, 3, 4, 5, None]}))[0])
    assert view.known_faults().tolist() == [2]
    assert Dataset(view)[[1, 0]]["x"].tolist() == [3, 0]
    with pytest.raises(bw.SchemaError, match=r'^sample 2, which was sample 6: "x" is null') as caught:
        Dataset(view)[[0, 1, 2]]
    assert caught.value.sample == 2
