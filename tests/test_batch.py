import collections
import dataclasses
import pickle

import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack, tensorclass

import batchwire as bw
from batchwire.batch import to_tensordict

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Holder:
    inside: object


@tensorclass
class Point:
    x: torch.Tensor


def sample():
    inner = TensorDict({"y": torch.ones(2, 3)}, [2, 3])
    leaves = {"x": torch.ones(2), "inner": inner, "empty": TensorDict({}, [2]), "name": NonTensorStack("a", "b")}
    return TensorDict(leaves, [2], device="cpu").rename_("row")


def test_apply_reaches_tensors_in_tensordicts_in_containers_and_keeps_their_shape():
    td = sample().lock_()
    result = bw.apply({"a": [Pair(td, torch.ones(1))], "b": Holder("text")}, torch.Tensor, torch.mul, other=3)
    got, plain = result["a"][0]
    assert (plain.tolist(), result["b"], got["x"].tolist(), td["x"].tolist()) == ([3], Holder("text"), [3, 3], [1, 1])
    assert (got.batch_size, got["inner"].batch_size, got.names, got.device) == ((2,), (2, 3), ["row"], td.device)
    assert (list(got.keys()), list(got["name"]), got["inner", "y"].sum()) == (list(td.keys()), ["a", "b"], 18)


@pytest.mark.parametrize("td", [Point(torch.ones(2), batch_size=[2]), lazy_stack([TensorDict(x=torch.ones(()))] * 2)])
def test_apply_and_move_keep_the_class(td):
    for result in (bw.apply([td], torch.Tensor, torch.neg)[0], bw.move([td], "meta")[0]):
        assert (type(result), result.batch_size) == (type(td), (2,))
    assert bw.apply(td, torch.Tensor, torch.neg).get("x").tolist() == [-1, -1]


def test_apply_can_take_whole_tensordicts_and_does_not_undo_a_move():
    assert bw.apply([sample(), 1], TensorDict, len) == [2, 1]
    assert bw.apply(sample(), torch.Tensor, torch.Tensor.to, "meta")["inner", "y"].is_meta


def test_move_moves_everything_and_casts_nothing():
    td, holder, text = bw.move((sample(), Holder(torch.arange(2)), "text"), "meta")
    assert (td.batch_size, td["inner"].batch_size, td["inner", "y"].is_meta) == ((2,), (2, 3), True)
    assert (holder.inside.is_meta, holder.inside.dtype, text) == (True, torch.int64, "text")


@pytest.mark.parametrize("known", [True, False])
def test_a_batch_is_the_tensordict_that_the_constructor_would_make(monkeypatch, known):
    if not known:
        monkeypatch.setattr("batchwire.batch._SKIPS_CONSTRUCTORS", False)
    x, y = torch.zeros(3, 2), torch.ones(3)
    made, stock = to_tensordict({("a", "x"): x, ("y",): y}, [3]), TensorDict({"a": {"x": x}, "y": y}, [3], "cpu")
    assert (repr(made), made.names, made.is_locked) == (repr(stock), stock.names, False)
    assert all(value == getattr(stock["a"], name) for name, value in vars(made["a"]).items())
    assert pickle.loads(pickle.dumps(made.lock_()[1:]))["a", "x"].shape == (2, 2)


@pytest.mark.parametrize("known", [True, False])
def test_each_text_in_a_batch_is_wrapped_as_tensordict_would_and_by_itself(monkeypatch, known):
    if not known:
        monkeypatch.setattr("batchwire.batch._SKIPS_CONSTRUCTORS", False)
    values = ["a", "a", {"b": [1]}, None]
    batch = to_tensordict({("text",): values}, [4])
    made, stock = batch.get("text")[0], NonTensorData(data="a", device="cpu")
    assert (type(made), repr(vars(made))) == (NonTensorData, repr(vars(stock)))
    assert vars(made._tensordict) == vars(stock._tensordict)
    assert repr(vars(batch.get("text"))) == repr(vars(NonTensorStack(*batch.get("text").tensordicts)))
    assert pickle.loads(pickle.dumps(batch)).get("text").tolist() == values
    batch[0] = TensorDict({"text": "z"})
    assert batch.get("text").tolist() == ["z", *values[1:]]
