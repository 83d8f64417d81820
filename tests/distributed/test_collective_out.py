"""`out=` on broadcast and all-reduce."""

import re
import sys
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass

import batchwire as bw
from tests.distributed.spmd import WIRES, assert_same, on_ranks
from tests.distributed.test_collective_groups import resident_bytes
from tests.distributed.test_collective_properties import REAL, draw, leafwise, plain_reduction


@tensorclass
class Pair:
    x: torch.Tensor


@on_ranks(1, 2, 3, wires=WIRES)
def test_results_in_place_equal_new_ones(rank, world_size):
    for seed in range(10):
        op, root, options = ["mean", "sum", "prod", "min", "max"][seed % 5], seed % world_size, {"check": seed % 3 > 0}
        dtypes = REAL if op in ("min", "max") else REAL[-4:]
        tds = [draw(seed, peer, [9], dtypes) for peer in range(world_size)]
        expected = leafwise(lambda parts, op=op: plain_reduction(op, parts), tds)
        local, other = draw(seed, rank, [9], dtypes), draw(seed, 5, [9], dtypes)
        assert bw.td_all_reduce(local, op, out=other, **options) is other
        assert_same(local, tds[rank])
        assert bw.td_all_reduce(local, op, out=local, async_op=True, **options).wait() is local
        assert_same(local, expected)
        assert_same(other, expected)

        source, local = draw(seed, root, [9]), draw(seed, rank, [9])
        out = None if rank == root and seed % 2 else local
        result = bw.td_broadcast(local if rank == root or seed < 5 else None, root, out=out, **options)
        assert (result is local) == (out is not None)
        assert_same(local, source)


@on_ranks(3, wires=WIRES)
def test_a_models_tied_weights_and_their_gradients_change_in_place(rank, world_size):
    def make(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(140, 140), torch.nn.Linear(140, 140))
        model[1].weight = model[0].weight
        return model

    with torch.random.fork_rng():
        model, source = make(rank), make(1)
    stale = model(torch.ones(140)).sum()
    params = TensorDict.from_module(model, lock=True)
    bw.td_broadcast(params, src=1, out=params)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()

    model.zero_grad()
    model(torch.full((140,), float(rank))).sum().backward()
    source(torch.arange(3.0)[:, None].expand(3, 140)).sum(1).mean().backward()
    grads = {name: weight.grad for name, weight in model.named_parameters(remove_duplicate=False)} | {"frozen": None}
    bw.td_all_reduce(grads, out=grads)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in source.parameters()])


@on_ranks(3, wires=("direct", "native"))
def test_out_may_overlap_the_input_in_any_way(rank, world_size):
    def fresh():
        return torch.arange(3000.0) + rank

    total = 3 * torch.arange(3000.0) + 3
    base = fresh()
    bw.td_all_reduce(base[:2000], "sum", out=base[1000:])
    assert_same(base, torch.cat([fresh()[:1000], total[:2000]]))
    base = fresh()
    bw.td_all_reduce([base[:1500], base[1500:]], "sum", out=[base[1500:], base[:1500]])
    assert_same(base, total.roll(1500))
    base = fresh()
    bw.td_all_reduce([base, base[:700]], "sum", out=[base, base[:700]])
    assert_same(base, total)
    base = fresh()
    bw.td_all_reduce(base[::2], "sum", out=base[::2])
    assert_same(base[::2], total[::2])
    assert_same(base[1::2], fresh()[1::2])


@on_ranks(2, wires=("inline", "native"))
def test_a_broadcast_replaces_the_values_of_out_that_are_not_tensors(rank, world_size):
    state = {"groups": [{"lr": 0.1 + rank}], "td": TensorDict(name=f"rank {rank}"), "pair": Pair(torch.tensor(rank))}
    bw.td_broadcast(state, src=1, out=state)
    assert (state["groups"], state["td"]["name"], state["pair"].x) == ([{"lr": 1.1}], "rank 1", 1)


@on_ranks(2, wires=WIRES)
def test_an_out_that_does_not_fit_stops_every_rank_and_is_untouched(rank, world_size):
    def make(**changes):
        return TensorDict({"x": torch.ones(2, 3), "y": torch.ones(2, 3), **changes}, [2])

    tied, given = torch.ones(2, 3), make() + 1
    with torch.inference_mode():
        frozen = make()
    for message, bad in [
        ('"y" is float32 [2, 3] in the result, but float16 [2, 3] in out', make(y=torch.ones(2, 3).half())),
        ("but float32 [2, 4] in out", make(y=torch.ones(2, 4))),
        ('"z" is missing in the result', make(z=torch.ones(2))),
        ("but missing in out", make().exclude("y")),
        ("an expanded tensor", make(y=torch.ones(3).expand(2, 3))),
        ("from inference mode", frozen),
        ("a lazy stack", lazy_stack(list(make())).lock_()),
        ('"x" and "y" are one tensor in out', make(x=tied, y=tied)),
    ]:
        for collective in (bw.td_all_reduce, lambda td, out: bw.td_broadcast(td, 1, out=out)):
            out = bad if rank else make()
            with pytest.raises(bw.MismatchError, match=f"invalid on rank 1: .*{re.escape(message)}"):
                collective(given, out=out)
            assert (out == 1).all()
        if "result" not in message and "but" not in message:
            out = bad.contiguous().clone()
            assert_same(bw.td_all_reduce(given, out=out), given)

    out = make(name="same")
    with pytest.raises(bw.MismatchError, match='"name" is not a tensor'):
        bw.td_all_reduce(given.clone().set("name", str(rank)), out=out)
    assert (out.exclude("name") == 1).all()
    with pytest.raises(bw.SchemaError, match="does not let it be replaced"):
        bw.td_broadcast(out, out=out.lock_())
    with pytest.raises(bw.SchemaError, match=r"float64 \[\] in the result, but int64"):
        bw.td_all_reduce(torch.tensor(1), out=torch.tensor(1))
    with pytest.raises(bw.SchemaError, match="out cannot hold a result"):
        bw.td_all_reduce(given, out=True)
    with pytest.raises(ValueError, match="sync_grads"):
        bw.td_all_reduce(given, out=given, sync_grads=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@on_ranks(2)
def test_a_call_in_place_makes_no_second_copy(rank, world_size):
    td = TensorDict({key: torch.full((2048, 6144), 1.0 + rank) for key in "ab"})
    for collective in (bw.td_all_reduce, bw.td_broadcast):
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's own peak
        before = resident_bytes("VmRSS")
        collective(td, out=td)
        assert resident_bytes("VmHWM") - before < 0.25 * td.bytes()
    assert (td == 1.5).all()


@on_ranks(2)
def test_a_large_sum_in_place_is_right_whichever_ranks_call_asynchronously(rank, size):
    for asynchronous in [(), (0,), (0, 1)]:
        values = torch.arange(100_000.0) * (rank + 1)
        result = bw.td_all_reduce(values, "sum", out=values, async_op=rank in asynchronous)
        other = bw.td_all_reduce(torch.ones(100_000), "sum")
        assert (result.wait() if rank in asynchronous else result) is values
        assert torch.equal(values, torch.arange(100_000.0) * 3)
        assert torch.equal(other, torch.full((100_000,), 2.0))
