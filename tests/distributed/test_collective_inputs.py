"""The kinds of input, and what survives the trip."""

import collections
import dataclasses
import fractions
import pickle
from unittest import mock

import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack, tensorclass

import batchwire as bw
from tests.distributed.spmd import WIRES, assert_same, on_ranks
from tests.helpers import has_text_in_no_rows


@tensorclass
class Step:
    reward: torch.Tensor
    task: str
    extra: torch.Tensor | None = None


@dataclasses.dataclass(frozen=True)
class Output:
    td: TensorDict
    loss: torch.Tensor
    split: str


Pair = collections.namedtuple("Pair", ["left", "right"])


@on_ranks(1, 2)
def test_names_locks_lazy_stacks_and_empty_tensordicts(rank, world_size):
    nested = TensorDict({"x": torch.zeros(2, 3)}, [2, 3], names=["env", "time"])
    td = TensorDict({"nested": nested}, [2], names=["env"]).lock_()
    gathered = bw.td_all_gather(td, dim=-1)
    assert (gathered.names, gathered["nested"].names) == (["env", None], ["env", None, "time"])
    assert td.is_locked
    assert not gathered.is_locked
    assert bw.td_scatter(gathered, dim=1)["nested"].names == ["env", "time"]
    assert bw.td_all_reduce(td).names == ["env"]

    lazy = lazy_stack([TensorDict({"x": torch.tensor(rank + row)}) for row in (0, 10)])
    assert bw.td_all_gather(lazy)["x"].tolist() == [[peer, peer + 10] for peer in range(world_size)]
    assert_same(bw.td_all_gather(TensorDict({}, [4])), TensorDict({}, [world_size, 4]))
    assert_same(bw.td_all_reduce(TensorDict({}, [4]), check=False), TensorDict({}, [4]))


@on_ranks(2, wires=WIRES)
def test_a_tensorclass_keeps_its_class(rank, world_size):
    step = Step(reward=torch.full((2,), float(rank)), task="push", batch_size=[2])
    for result, rewards in [
        (bw.td_all_gather(step, mode="cat"), [0, 0, 1, 1]),
        (bw.td_all_reduce(step), [0.5, 0.5]),
        (bw.td_broadcast(step if rank else None, src=1), [1, 1]),
        (bw.td_all_gather(TensorDict({"step": step}, [2]))["step"], [[0, 0], [1, 1]]),
    ]:
        assert (type(result), result.reward.tolist(), result.extra) == (Step, rewards, None)
    assert bw.td_all_reduce(step).task == "push"


@has_text_in_no_rows
@on_ranks(3, wires=WIRES)
def test_strings_travel_without_pickle(rank, world_size):
    captions = [[], ["żółw", ""], ["x" * 100_000]]
    td = TensorDict({"host": f"node{rank}"}, [len(captions[rank])])
    td.set("caption", NonTensorStack(*captions[rank]))
    with mock.patch.object(pickle, "dumps", side_effect=AssertionError):
        result = bw.td_all_gather(td, mode="cat", check=False)
        back = bw.td_scatter(result if rank == 0 else None, mode="cat")
    assert isinstance(result.get("caption"), NonTensorStack)
    assert result.get("caption").tolist() == captions[1] + captions[2]
    assert result.get("host").tolist() == ["node1", "node1", "node2"]
    assert back.get("caption").tolist() == [(captions[1] + captions[2])[rank]]


@on_ranks(2)
def test_other_objects_come_back_as_they_were(rank, world_size):
    def objects(peer):
        return [None, [1, peer], (peer, b"\xff"), {1: 2.5}, fractions.Fraction(peer, 3)]

    td = TensorDict({"o": NonTensorStack(*(NonTensorData(data=item) for item in objects(rank)))}, [5])
    gathered = bw.td_all_gather(td)
    assert gathered.get("o").tolist() == [objects(0), objects(1)]
    assert bw.td_all_gather(gathered).get("o").tolist() == [[objects(0), objects(1)]] * 2
    assert bw.td_all_to_all(gathered).get("o").tolist() == [objects(rank)] * 2
    assert bw.td_scatter(gathered).get("o").tolist() == objects(rank)
    assert bw.td_reduce_scatter(gathered).get("o").tolist() == objects(rank)
    assert bw.td_all_gather(TensorDict({"name": f"r{rank}"})).get("name").tolist() == ["r0", "r1"]


@on_ranks(2, wires=WIRES)
def test_containers_keep_their_types(rank, world_size):
    value = torch.tensor([float(rank)])
    items = [("out", Output(TensorDict({"x": value}, [1]), value + 2, "val")), (3, [Pair(value + 4, None)])]
    given = dict(items[::-1] if rank else items)
    for result, values in [
        (bw.td_all_gather(given, mode="cat"), [0, 1]),
        (bw.td_all_reduce(given), [0.5]),
        (bw.td_broadcast(given if rank else None, src=1), [1]),
    ]:
        out, [pair] = result["out"], result[3]
        assert (type(out), type(pair), out.split, pair.right) == (Output, Pair, "val", None)
        assert out.td["x"].tolist() == (out.loss - 2).tolist() == (pair.left - 4).tolist() == values
    assert list(bw.td_all_gather(given)) == list(given)


@on_ranks(3, wires=WIRES)
def test_ragged_leaves_are_padded(rank, world_size):
    rows = [[[1, 2]], [], [[3, 4, 5], [6, 7, 8]]][rank]
    tokens = torch.tensor(rows, dtype=torch.int64).view(len(rows), [2, 0, 3][rank])
    td = TensorDict({"tokens": tokens, "flag": torch.ones(len(rows), dtype=torch.bool)}, [len(rows)])
    result = bw.td_all_gather(td, mode="cat", pad_value=-1)
    assert result["tokens"].tolist() == [[1, 2, -1], [3, 4, 5], [6, 7, 8]]
    stacked = bw.td_all_gather(TensorDict({"x": torch.ones(1, rank)}, [1]), pad_value=0, check=False)
    assert stacked["x"].tolist() == [[[0, 0]], [[1, 0]], [[1, 1]]]
    with pytest.raises(bw.SchemaError, match=r'"tokens" needs padding, but int64 cannot hold pad_value=0\.5'):
        bw.td_gather(td, mode="cat", pad_value=0.5)


@on_ranks(1, 2, wires=("inline", "direct"))
def test_results_own_their_memory(rank, world_size):
    shared = torch.ones(world_size, 3, requires_grad=True)
    td = TensorDict({"a": shared, "b": shared}, [world_size])
    operations = [bw.td_all_gather, bw.td_all_reduce, bw.td_broadcast, bw.td_scatter]
    operations += [bw.td_reduce_scatter, bw.td_all_to_all]
    leaves = [leaf for operation in operations * 2 for leaf in operation(td).values()]
    assert len({leaf.untyped_storage().data_ptr() for leaf in [shared, *leaves]}) == len(leaves) + 1
    assert all(leaf.is_contiguous() and leaf.eq(1).all() and not leaf.requires_grad for leaf in leaves)


@on_ranks(1, 2, wires=("inline", "direct"))
def test_torchs_defaults_and_modes_change_nothing(rank, world_size):
    x = torch.tensor([0.1, 0.7]) + rank
    td = TensorDict({"x": x, "h": x.half(), "g": -x.half(), "n": torch.tensor([rank, 1])}, [2])

    def everything():
        return [
            bw.td_all_gather(td, async_op=True).wait(),
            bw.td_all_gather(td[: rank + 1], mode="cat", pad_value=0),
            bw.td_all_reduce(td, weight=rank + 1),
            bw.td_all_reduce(td, check=False),
            bw.td_broadcast(None if rank else td),
        ]

    expected, state = everything(), torch.get_rng_state()
    torch.set_default_dtype(torch.bfloat16)
    torch.set_default_device("meta")
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            results = everything()
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_default_device(None)
    for result, wanted in zip(results, expected, strict=True):
        assert_same(result, wanted)
    assert torch.equal(torch.get_rng_state(), state)


@dataclasses.dataclass
class ModelOutput(collections.OrderedDict):
    logits: torch.Tensor
    loss: torch.Tensor | None = None


@on_ranks(2)
def test_a_dataclass_that_is_also_a_dict_comes_back_as_both(rank, world_size):
    result = bw.td_all_gather(ModelOutput(torch.tensor(rank)))
    assert (result.logits.tolist(), list(result), result["logits"] is result.logits) == ([0, 1], ["logits"], True)


@on_ranks(2)
def test_a_python_number_is_never_passed_off_as_a_sum(rank, world_size):
    counts = {"hits": torch.tensor(30.0), "seen": 32}
    for op in ("sum", {"hits": "mean", "seen": "prod"}):
        with pytest.raises(bw.SchemaError, match='"seen" is not a tensor'):
            bw.td_all_reduce(counts, op)
    assert bw.td_all_reduce(counts) == counts
