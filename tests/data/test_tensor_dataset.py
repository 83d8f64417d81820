"""`TensorDataset` is read in place, and plain samples take a short cut that changes no result."""

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import batchwire as bw
from batchwire.data.dataset import source_of
from tests.helpers import flat, rows_of


def tensors(start=0):
    return TensorDataset(torch.arange(30.0).view(3, 10).T + start, torch.arange(10) + start)


@pytest.mark.parametrize(
    "wrap",
    [lambda data: data, lambda data: Subset(data, [7, -1, 2]), lambda data: ConcatDataset([data, tensors(50)])],
    ids=["alone", "subset", "concat"],
)
def test_it_gives_a_dataloaders_batches_without_being_called(wrap):
    data = wrap(tensors())
    opened = bw.open(data, names=["x", "y"])
    assert not source_of(opened).runs_python
    for batch, expected in zip(bw.Loader(opened, 4), DataLoader(data, 4), strict=True):
        torch.testing.assert_close([batch["x"], batch["y"]], expected, rtol=0, atol=0)


def test_each_loop_has_the_tensors_as_they_then_are():
    data = tensors()
    loader = bw.Loader(data, 10)
    data.tensors[0].zero_()
    assert not next(iter(loader))["0"].any()
    data.tensors = data.tensors[0], torch.ones(10, dtype=torch.int64)
    assert loader.peek()["1"].tolist() == flat(rows_of(loader, "1")) == [1] * 10
    data.tensors = tuple(tensor[:5] for tensor in data.tensors)
    with pytest.raises(bw.SchemaError, match="now has 5"):
        list(loader)


def test_a_subclass_with_samples_of_its_own_is_called():
    class Doubled(TensorDataset):
        def __getitem__(self, row):
            return (2 * super().__getitem__(row)[0],)

    assert rows_of(bw.Loader(Doubled(torch.arange(3)), 3), "0") == [[0, 2, 4]]


def test_samples_that_differ_from_the_first_only_in_form_keep_their_values():
    samples = [
        {"x": torch.zeros(2), "n": 0},
        {"n": 1, "x": torch.ones(2)},
        {"x": np.full(2, 2, np.float32), "n": np.int64(2)},
        {"x": torch.full((2,), 3.0, requires_grad=True), "n": torch.tensor(3)},
    ]
    batch = bw.Loader(samples, 4).peek()
    assert batch["x"][:, 1].tolist() == batch["n"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("odd", [(2**63,), (1.5,), (True,), (1, 2)], ids=str)
def test_a_number_that_does_not_fit_is_not_cast(odd):
    with pytest.raises(bw.SchemaError, match="sample 1"):
        list(bw.Loader([(1,), odd], 2))
