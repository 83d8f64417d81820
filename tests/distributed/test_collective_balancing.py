"""`td_balance` and `micro_batches`, on random rows."""

import math
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from tensordict import TensorDict

import batchwire as bw
from batchwire.collectives.routes import Move
from tests.distributed.spmd import WIRES, forced, on_ranks
from tests.distributed.test_collective_rows import batch_of, draw_rows, rows_of


def from_all(value):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, value)
    return gathered


@on_ranks(1, 2, 3, 4, wires=WIRES)
def test_restore_inverts_a_balance_whose_heaviest_rank_is_within_one_row_of_the_mean(rank, size):
    for seed in range(4):
        everyone = [draw_rows(seed, peer) for peer in range(size)]
        cost = {row["number"]: len(row["tokens"]) ** 3 / 2 for rows in everyone for row in rows}
        td, equal_counts = batch_of(everyone[rank]), seed >= 2
        balanced, restore = bw.td_balance(
            td, [cost[row["number"]] for row in everyone[rank]], equal_counts=equal_counts
        )
        held = from_all(balanced["number"].tolist())
        assert sorted(number for numbers in held for number in numbers) == sorted(cost)
        loads = [sum(cost[number] for number in numbers) for numbers in held]
        assert max(loads) <= sum(loads) / size + max(cost.values(), default=0)
        assert not equal_counts or max(map(len, held)) == math.ceil(len(cost) / size) <= min(map(len, held)) + 1
        assert rows_of(restore(balanced)) == everyone[rank]
        assert (restore(balanced["tokens"] * 2) - td["tokens"]).values().tolist() == td["tokens"].values().tolist()


@on_ranks(3)
def test_the_bound_holds_for_any_costs_and_no_rank_receives_more_than_its_rows(rank, size):
    for seed in range(20):
        rng = random.Random(f"{seed} {rank}")
        cost = torch.tensor([rng.paretovariate(1) * (seed > 1) for _ in range(rng.randrange(10 + 30 * rank))]).double()
        with mock.patch.object(Move, "allocate", autospec=True, side_effect=Move.allocate) as allocate:
            balanced, _ = bw.td_balance({"row": cost}, cost, equal_counts=seed % 2)
        results = [call.args[0].result.nodes for call in allocate.call_args_list]
        assert [nodes["row",].shape for nodes in results if ("row",) in nodes] == [balanced["row"].shape]
        held = from_all(balanced["row"])
        assert max(map(sum, held)) <= torch.cat(held).sum() / size + torch.cat(held).max()
        assert seed > 1 or max(map(len, held)) - min(map(len, held)) <= 1  # Rows that cost nothing are spread too.


@on_ranks(1, 3)
def test_rows_of_one_id_end_on_one_rank_wherever_they_began(rank, size):
    prompts = [(3 * row + rank) % 6 if size > 1 else row % 6 for row in range(12)]
    for ids, equal_counts in (torch.tensor(prompts), False), ([f"prompt {p}" for p in prompts], True):
        spread = np.roll(np.arange(12) // 2, rank)  # Each of these is on every rank.
        for given, labels in (ids, prompts), (spread, spread.tolist()):
            td = TensorDict({"id": torch.tensor(labels), "cost": torch.tensor(labels) ** 2}, [12])
            balanced, restore = bw.td_balance(td, td["cost"], keep_together=given, equal_counts=equal_counts)
            held = from_all(balanced)
            assert sorted(i for each in held for i in set(each["id"].tolist())) == list(range(6))
            loads = [int(each["cost"].sum()) for each in held]
            assert max(loads) <= sum(loads) / size + 25 * 2 * size
            assert not equal_counts or len(balanced) == 12
            assert (restore(balanced) == td).all()


@on_ranks(2)
def test_balance_and_restore_pad_when_told_to(rank, size):
    ids = torch.ones(2, rank + 1, dtype=torch.int64)
    with pytest.raises(bw.MismatchError, match=r"td_balance: .* Pass pad_value="):
        bw.td_balance(ids, [1, 1])
    balanced, restore = bw.td_balance(ids, [1, 1], pad_value=9, pad_side="left")
    assert balanced.tolist() == [[9, 1], [1, 1]]
    with pytest.raises(bw.MismatchError, match=r"restore: .* Pass pad_value="):
        restore(balanced[:, : rank + 1])
    assert restore(balanced[:, : rank + 1], pad_value=0).tolist() == [[[9, 0], [9, 1]], [[1, 0], [1, 1]]][rank]


@pytest.mark.parametrize("packed", [False, True])
def test_eight_rows_of_seven_under_a_budget_of_eight_are_eight_parts(packed):
    assert [len(part) for part, _ in bw.micro_batches(torch.zeros(8), [7] * 8, 8, packed=packed)] == [1] * 8


def test_parts_are_few_and_keep_the_graph_and_the_rows_own_objects():
    assert len(bw.micro_batches(torch.zeros(6), [2, 8, 2, 4, 2, 4], 8)) == 3
    assert len(bw.micro_batches(torch.zeros(6), [5, 4, 3, 7, 6, 5], 10, packed=True)) == 3
    x, functions = torch.ones(3, requires_grad=True), [lambda: 0, lambda: 1, lambda: 2]
    for part, rows in bw.micro_batches(TensorDict({"x": x, "function": functions}, [3]), [1, 2, 1], 2):
        assert [function() for function in part.get("function").tolist()] == rows.tolist()
        (part["x"] * rows).sum().backward()
    assert x.grad.tolist() == [0, 1, 2]


@on_ranks(1, 2, 3, 4)
def test_every_rank_has_as_many_parts_and_none_passes_its_budget(rank, size):
    for seed in range(12):
        rows, packed, budget = draw_rows(seed, rank), seed % 2 == 1, 8 + seed + rank * (seed > 7)
        lengths = [len(row["tokens"]) for row in rows]
        parts = bw.micro_batches(batch_of(rows), lengths, budget, packed=packed)
        assert len(set(from_all(len(parts)))) == 1
        assert sorted(index for _, picked in parts for index in picked.tolist()) == list(range(len(rows)))
        assert sum(len(part) == 0 for part, _ in parts) == max(0, len(parts) - len(rows))
        for part, picked in parts:
            assert rows_of(part) == [rows[index] for index in picked]
            sizes = [lengths[index] for index in picked]
            assert (sum(sizes) if packed else len(sizes) * max(sizes, default=0)) <= budget


def language_model():
    weights = torch.randn(7, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return torch.nn.Embedding.from_pretrained(weights, freeze=False)


def summed_loss(model, tokens):
    return torch.nn.functional.cross_entropy(model(tokens % 7), tokens % 5, reduction="sum")


@on_ranks(1, 2, 3, 4)
def test_the_gradient_over_balanced_micro_batches_is_that_of_one_process(rank, size):
    for seed, counts in (1, [9, 0, 3, 1]), (2, [2, 0, 0, 1]):
        everyone = [draw_rows(seed, peer, counts[peer]) for peer in range(size)]
        tokens, alone = torch.tensor([t for rows in everyone for row in rows for t in row["tokens"]]), language_model()
        (summed_loss(alone, tokens) / len(tokens)).backward()

        model, td = torch.nn.parallel.DistributedDataParallel(language_model()), batch_of(everyone[rank])
        td, _ = bw.td_balance(td, td["tokens"].offsets().diff())
        lengths = td["tokens"].offsets().diff()
        total = bw.td_all_reduce(lengths.sum(), "sum")
        for part, _ in bw.micro_batches(td, lengths, 10, packed=True):
            (summed_loss(model, part["tokens"].values().long()) * size / total).backward()
        torch.testing.assert_close(model.module.weight.grad, alone.weight.grad)


@on_ranks(2)
def test_bad_input_on_one_rank_raises_on_all_and_leaves_the_group_usable(rank, size):
    td = torch.arange(2)
    for message, call, bad in [
        ("rank 1: ValueError: cost is nan at row 1", bw.td_balance, {"cost": [1, math.nan]}),
        ("cost is inf at row 0", bw.td_balance, {"cost": torch.tensor([math.inf, 1]).bfloat16()}),
        ("cost is -1 at row 0", bw.td_balance, {"cost": [-1, 1]}),
        (r"one number for each of 2 rows, not shape \[2, 1\]", bw.td_balance, {"cost": torch.ones(2, 1)}),
        ("equal_counts is False on rank 0 but True on rank 1", bw.td_balance, {"equal_counts": True}),
        ("keep_together is absent on rank 0 but given", bw.td_balance, {"keep_together": [0, 0]}),
        ("keep_together must be", bw.td_balance, {"keep_together": "id"}),
        (r"int64 \[2\] on rank 0 but float32 \[2\] on rank 1", bw.td_balance, {"td": td.float()}),
        ("row 1 has 9 tokens, which is over max_tokens=8", bw.micro_batches, {"lengths": [1, 9]}),
        ("lengths must hold integers, not float32", bw.micro_batches, {"lengths": torch.tensor([1.5, 2])}),
        ("max_tokens must be an integer of at least 1", bw.micro_batches, {"max_tokens": 0}),
        ('"text" has values that cannot follow the rows', bw.micro_batches, {"td": {"x": td, "text": ["a", "b"]}}),
        ('"text" has values that cannot follow', bw.td_balance, {"td": {"x": td, "text": np.array(["a", "b"])}}),
        ("needs one length per rank", bw.micro_batches, {"td": [td, td[:1]]}),
    ]:
        good = {"cost": [1, 1]} if call is bw.td_balance else {"lengths": [1, 1], "max_tokens": 8}
        with pytest.raises(bw.MismatchError, match=message):
            call(**{"td": td} | good | (bad if rank else {}))
    with pytest.raises(ValueError, match="as many rows for each id of keep_together, but they have from 1 to 3"):
        bw.td_balance(td, [1, 1], keep_together=[0, rank], equal_counts=True)
    restores = [bw.td_balance(td, [1, 1])[1] for _ in range(2)]
    with pytest.raises(bw.MismatchError, match="restore: the call of td_balance is number"):
        restores[rank](td)
    with pytest.raises(bw.MismatchError, match="the result has 1 rows, but td_balance gave this rank 2"):
        restores[0](td[rank:])
    with pytest.raises(bw.SchemaError, match="no rows; put a list in a TensorDict"):
        restores[0](["a", "b"])
    assert len(restores[0](TensorDict({"text": ["a", "b"]}, [2]))["text"]) == 2
    assert bw.td_all_reduce(td, "sum").tolist() == [0, 2]


@on_ranks(2, 4)
def test_a_balance_makes_as_many_backend_calls_at_any_number_of_ranks(rank, size):
    td = batch_of(draw_rows(1, rank, 3 + rank))
    with forced("native") as calls:
        bw.td_balance(td, td["number"])
    # The costs and then the rows each take three calls to agree on their sizes, and one to travel.
    headers = ["all-reduce", "all-gather"]
    assert calls == [*headers, "all-gather", "all-gather", *headers, "all-to-all", "all-to-all"]
