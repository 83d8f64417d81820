"""Jagged leaves, padding and `dst=`, against lists of rows."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack, pad_sequence

import batchwire as bw
from batchwire.collectives import values
from tests.distributed.spmd import WIRES, on_ranks


def draw_rows(seed, rank, count=None):
    """Rows as plain dicts. At every third seed all are equally long."""
    rng = random.Random(f"{seed} {rank}")
    rows = []
    for index in range(rng.choice([0, 1, 4, 7]) if count is None else count):
        length, number = 4 if seed % 3 == 0 else rng.randrange(9), 100 * rank + index
        tokens = [10 * number + place for place in range(length)]
        positions = [[token + axis for token in tokens] for axis in range(4)]
        rows.append(
            {"number": number, "tokens": tokens, "positions": positions, "text": f"é{number}", "meta": {1: rank}}
        )
    return rows


def batch_of(rows, gaps=False):
    """`gaps` leaves an unused value before each row of "tokens", which then has lengths beside its offsets."""
    lengths = torch.tensor([len(row["tokens"]) for row in rows], dtype=torch.int64)
    tokens = torch.tensor([token for row in rows for token in [-1] * gaps + row["tokens"]], dtype=torch.int16)
    positions = torch.tensor([[p for row in rows for p in row["positions"][axis]] for axis in range(4)]).float()
    offsets, jagged = F.pad(lengths.cumsum(0), (1, 0)), torch.nested.nested_tensor_from_jagged
    starts = (offsets + torch.arange(len(offsets)) + 1).clamp(max=len(tokens))
    leaves = {
        "number": torch.tensor([row["number"] for row in rows], dtype=torch.int64),
        "tokens": jagged(tokens, starts, lengths) if gaps else jagged(tokens, offsets),
        "inner": {"positions": jagged(positions, offsets, jagged_dim=2)},
        "text": NonTensorStack(*(row["text"] for row in rows)),
        "meta": NonTensorStack(*(NonTensorData(data=row["meta"]) for row in rows)),
    }
    return TensorDict(leaves, [len(rows)])


def rows_of(td):
    tokens, positions = td["tokens"], td["inner", "positions"]
    assert [isinstance(size, int) for size in (*tokens.shape, *positions.shape)] == [True, False, True, True, False]
    assert (tokens.dtype, positions.dtype) == (torch.int16, torch.float32)
    columns = {
        "number": td["number"].tolist(),
        "tokens": [row.tolist() for row in tokens.unbind()],
        "positions": [row.tolist() for row in positions.unbind()],
        "text": td.get("text").tolist(),
        "meta": td.get("meta").tolist(),
    }
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    assert td.batch_size == (len(rows),)
    return rows


def share(rows, rank, size):
    return [rows[index] for index in torch.arange(len(rows)).tensor_split(size)[rank]]


@on_ranks(1, 2, 3, wires=WIRES)
def test_jagged_rows_and_their_text_go_where_lists_of_them_would(rank, size):
    for seed in range(4):
        everyone, root, check = [draw_rows(seed, peer) for peer in range(size)], seed % size, seed % 2 == 0
        td, joined = batch_of(everyone[rank], gaps=seed == 1), [row for rows in everyone for row in rows]
        options = {"mode": "cat", "check": check}
        gathered, counts = bw.td_all_gather(td, return_counts=True, **options)
        assert (rows_of(gathered), counts) == (joined, list(map(len, everyone)))
        gathered = bw.td_gather(td, root, **options)
        assert rows_of(gathered) == joined if rank == root else gathered is None
        template = batch_of(draw_rows(seed + 1, rank, len(everyone[root]))) if (rank + seed) % 2 else None
        given = td if rank == root else template
        assert rows_of(bw.td_broadcast(given, root, check=check)) == everyone[root]
        assert rows_of(bw.td_scatter(given, root, **options)) == share(everyone[root], rank, size)
        assert rows_of(bw.td_all_to_all(td, **options)) == [row for rows in everyone for row in share(rows, rank, size)]

        dst = {row["number"]: random.Random(seed + row["number"]).randrange(size) for row in joined}
        handle = bw.td_all_to_all(
            td, dst=[dst[row["number"]] for row in everyone[rank]], return_counts=True, async_op=True, **options
        )
        received, counts = handle.wait()
        assert rows_of(received) == [row for row in joined if dst[row["number"]] == rank]
        assert counts == [sum(dst[row["number"]] == rank for row in rows) for rows in everyone]
        assert rows_of(td) == everyone[rank]


@on_ranks(2)
def test_one_jagged_row_for_each_rank_needs_no_mode(rank, size):
    everyone = [draw_rows(1, peer, size) for peer in range(size)]
    assert rows_of(bw.td_all_to_all(batch_of(everyone[rank]), check=False)) == [rows[rank] for rows in everyone]
    row = bw.td_scatter(batch_of(everyone[0]) if rank == 0 else None)
    assert (row["inner", "positions"].tolist(), row["text"]) == (everyone[0][rank]["positions"], f"é{rank}")


@on_ranks(2)
def test_jagged_leaves_of_equal_lengths_combine_and_pad_to_their_longest_row(rank, size):
    rows = [torch.ones(rank + 1), torch.ones(3)]
    apart = [torch.nested.nested_tensor(rows, layout=torch.jagged) for _ in range(2)]
    left, right = bw.td_all_gather(apart, mode="cat")
    assert (left + right).to_padded_tensor(0).tolist() == [[2, 0, 0], [2, 2, 2], [2, 2, 0], [2, 2, 2]]


@on_ranks(2, wires=WIRES)
def test_gradients_pass_through_jagged_leaves_and_left_padding(rank, size):
    x = torch.ones(rank + 2, requires_grad=True)
    given = {"jagged": torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 1, len(x)])), "padded": x[None]}
    result = bw.td_all_gather(given, mode="cat", pad_value=0, pad_side="left", sync_grads=True)
    (result["jagged"].values() @ torch.arange(5.0) + (result["padded"] @ torch.tensor([10.0, 20, 30])).sum()).backward()
    assert x.grad.tolist() == [[40, 62], [24, 46, 68]][rank]
    assert not bw.td_all_gather(given, mode="cat", pad_value=0)["jagged"].requires_grad


@on_ranks(3, wires=WIRES)
def test_each_key_is_padded_with_its_value_on_its_side(rank, size):
    def make(peer):
        prompt = {"ids": torch.arange(3 * (peer + 1)).view(3, -1), "mask": torch.ones(3, peer + 1, dtype=torch.bool)}
        return TensorDict({"prompt": prompt, "answer": torch.full((3, 2, 3 - peer), peer + 0.5)}, [3])

    def padded(peer):
        td = make(peer)
        td["prompt", "ids"] = F.pad(td["prompt", "ids"], (2 - peer, 0), value=50256)
        td["prompt", "mask"] = F.pad(td["prompt", "mask"], (2 - peer, 0), value=False)
        return td.set("answer", F.pad(td["answer"], (0, peer), value=-1))

    options = {"pad_value": {"prompt": 50256, ("prompt", "mask"): False, "answer": -1}, "pad_side": {"prompt": "left"}}
    expected = torch.stack([padded(peer) for peer in range(size)])
    assert (bw.td_all_gather(make(rank), **options) == expected).all()
    assert (bw.td_all_to_all(make(rank), **options) == expected[:, rank]).all()
    assert (bw.td_all_to_all(make(rank), mode="cat", dst=[2, 1, 0], **options) == expected[:, 2 - rank]).all()
    gathered = bw.td_gather(make(rank), 1, mode="cat", **options)
    assert rank != 1 or (gathered == expected.flatten()).all()


@on_ranks(3)
def test_dst_holds_global_ranks_and_follows_dim(rank, size):
    group = torch.distributed.new_group([1, 2])
    if rank:
        td = TensorDict({"x": torch.arange(6).view(2, 3) + 10 * rank, "same": f"from {rank}"}, [2, 3])
        result = bw.td_all_to_all(td, mode="cat", dim=1, dst=torch.tensor([2, 1, 2]), group=group)
        assert result["x"][0].tolist() == [None, [11, 21], [10, 12, 20, 22]][rank]
        assert result.get("same").tolist()[1] == ["from 1"] * rank + ["from 2"] * rank


@on_ranks(3)
def test_text_goes_only_to_the_rank_that_gets_its_row(rank, size):
    td = TensorDict({"text": [f"for rank {peer}" for peer in range(size)]}, [size])
    with mock.patch.object(values, "load", wraps=values.load) as load:
        assert bw.td_all_to_all(td).get("text").tolist() == [f"for rank {rank}"] * size
    assert b"".join(call.args[0] for call in load.call_args_list).count(b"for rank") == size


@on_ranks(2)
def test_the_advice_about_padding_works(rank, size):
    td = TensorDict({"ids": torch.ones(2, rank + 1, dtype=torch.int64), "mask": torch.ones(2, rank + 1) > 0}, [2])
    for mode in ("stack", "cat"):
        with pytest.raises(bw.MismatchError, match=r'"ids" is int64 \[2, 1\] on rank 0 .* Pass pad_value='):
            bw.td_all_to_all(td, mode=mode)
        assert bw.td_all_to_all(td, mode=mode, pad_value=0)["ids"].tolist() == [[1, 0], [1, 1]]
    stack = lazy_stack([TensorDict({"x": torch.ones(length)}) for length in (1, 2)])
    with pytest.raises(bw.SchemaError, match="pad_sequence"):
        bw.td_all_to_all(stack)
    assert bw.td_all_to_all(pad_sequence(stack.tensordicts))["x"].tolist() == [[1, rank]] * 2
    with pytest.raises(bw.SchemaError, match=r'"mask" needs padding, but bool .* give each key a value'):
        bw.td_all_to_all(td, pad_value=7)
    with pytest.raises(bw.MismatchError, match=r'"mask" is bool .* Add its key to pad_value'):
        bw.td_all_to_all(td, pad_value={"ids": 7})
    by_key = dict(sorted({"ids": 7, "mask": 0}.items(), reverse=rank == 1))
    assert bw.td_all_to_all(td, pad_value=by_key)["ids"].tolist() == [[1, 7], [1, 1]]


@on_ranks(2)
def test_bad_rows_on_one_rank_raise_on_all_and_leave_the_group_usable(rank, size):
    td, jagged = (
        batch_of(draw_rows(1, rank, 2)),
        torch.nested.nested_tensor([torch.ones(2, 3)] * 2, layout=torch.jagged),
    )
    for message, bad in [
        ("dst is 2 at row 1, which is not one of", {"dst": [0, 2]}),
        ("dst is -1 at row 0", {"dst": torch.tensor([-1, 0])}),
        (r"one integer for each of 2 rows, not shape \[3\]", {"dst": [0, 0, 0]}),
        ("dst must hold integers, not float32 values", {"dst": torch.zeros(2)}),
        ("dst is given on rank 0 but absent on rank 1", {"dst": None}),
        ('dst needs mode="cat"', {"mode": "stack"}),
        ('pad_side is "right" on rank 0 but "left" on rank 1', {"pad_side": "left"}),
        ("pad_side must be", {"pad_side": "front"}),
        ('pad_side names "token", which is not in the input', {"pad_side": {"token": "left"}}),
        ('pad_value is 0 on rank 0 but {"number": 0} on rank 1', {"pad_value": {"number": 0}}),
        (
            r"jagged int16 \[2, j\] on rank 0 but int16 \[2, 4\]",
            {"td": td.copy().set("tokens", torch.ones(2, 4).short())},
        ),
        ("ragged in a batch dimension", {"td": TensorDict({"x": jagged}, jagged.shape[:2])}),
        ("is jagged, so it splits and joins only by rows", {"td": jagged, "dim": 2}),
    ]:
        with pytest.raises(bw.MismatchError, match=message):
            bw.td_all_to_all(**{"td": td, "mode": "cat", "dst": [0, 1], "pad_value": 0} | (bad if rank else {}))
    with pytest.raises(
        bw.MismatchError, match=r"\[2, j, 3\] on rank 0 but jagged float32 \[2, 3, j\] .* Make it the same"
    ):
        bw.td_all_gather(jagged.transpose(1, 2) if rank else jagged, mode="cat", pad_value=0)
    with pytest.raises(bw.SchemaError, match='is jagged, and torch cannot stack that; pass mode="cat"'):
        bw.td_all_gather(td)
    with pytest.raises(bw.SchemaError, match=r"is jagged, which this call cannot take; pass its values\(\)"):
        bw.td_all_reduce(jagged)
    assert bw.td_all_reduce(jagged.values(), "sum").sum() == 24
