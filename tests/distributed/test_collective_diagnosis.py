import os
import re
import signal

import pytest
import torch
import torch.distributed as dist
from tensordict import TensorDict, UnbatchedTensor, lazy_stack

import batchwire as bw
from tests.distributed.harness import RankDied
from tests.distributed.spmd import WIRES, on_ranks


def td(length=2, names=None, **extra):
    return TensorDict({"x": torch.ones(length, 1), **extra}, [length], names=names)


def expect(error, message, collective, *args, **kwargs):
    """The call raises here, with or without a handle, and the group still works afterwards."""
    with pytest.raises(error, match=re.escape(message)):
        collective(*args, **kwargs)
    handle = collective(*args, async_op=True, **kwargs)
    with pytest.raises(error, match=re.escape(message)):
        handle.wait()
    assert bw.td_all_reduce(torch.tensor(1), "sum") == dist.get_world_size()


@on_ranks(3, wires=WIRES)
def test_every_rank_is_told_what_differs_and_where(rank, world_size):
    odd = rank == 2

    def differs(*args, **kwargs):
        expect(bw.MismatchError, *args, **kwargs)

    reward = torch.ones(2, 1, dtype=torch.int32 if odd else torch.float32)
    message = 'td_all_gather: ("next", "reward") is float32 [2, 1] on ranks 0-1 but int32 [2, 1] on rank 2.'
    differs(message, bw.td_all_gather, td(next={"reward": reward}))
    differs("on rank 2. A receiver passes None", bw.td_broadcast, td(y=reward))
    differs('"y" is missing on ranks 0-1 but present on rank 2', bw.td_all_reduce, td(y=reward) if odd else td())
    wide = td(y=torch.ones(2, 100_000 if odd else 1))
    differs("float32 [2, 100000] on rank 2. Make it the same", bw.td_all_reduce, wide)
    differs("Pass pad_value=", bw.td_all_gather, wide, mode="cat")
    differs('of batch size [3] on rank 2. Pass mode="cat"', bw.td_all_gather, td(2 + odd))
    differs('Pass mode="cat"', bw.td_all_gather, td(2 + odd), pad_value=0)
    differs("with names ['t'] on rank 2", bw.td_all_gather, td(names=["t"] if odd else None))
    message = "the operation is td_all_gather on ranks 0-1 but td_all_reduce on rank 2"
    differs(message, bw.td_all_reduce if odd else bw.td_all_gather, td())
    message = 'the op for "x" is "sum" on ranks 0-1 but "max" on rank 2'
    differs(message, bw.td_all_reduce, td(), "max" if odd else "sum")
    differs("src is 0 on ranks 0-1 but 1 on rank 2", bw.td_broadcast, td(), int(odd))
    differs("dst is 0 on ranks 0-1 but 1 on rank 2", bw.td_reduce, td(), int(odd))
    differs('mode is "stack" on ranks 0-1', bw.td_gather, td(), mode="cat" if odd else "stack")
    differs("weight is absent on ranks 0-1", bw.td_all_reduce, td(), weight=1 if odd else None)
    differs("sync_grads is off on ranks 0-1", bw.td_all_gather, td(), sync_grads=odd)
    message = '"y" is not a tensor, and has one value on ranks 0-1 but another on rank 2'
    differs(message, bw.td_reduce, td(y=str(odd)))
    differs(message, bw.td_gather, {"x": td(), "y": float(odd)})


@on_ranks(2, wires=WIRES)
def test_invalid_arguments_on_one_rank_stop_every_rank(rank, world_size):
    lone, pair = TensorDict({"x": torch.ones(1)}), TensorDict({"x": torch.ones(2)})
    for message, collective, value, options in [
        ("must be a TensorDict", bw.td_all_gather, None, {}),
        ('mode must be "stack" or "cat"', bw.td_all_gather, td(), {"mode": "join"}),
        ("finds no dim=3", bw.td_all_gather, td(), {"dim": 3}),
        ("give it a batch dimension", bw.td_all_gather, lone, {"mode": "cat"}),
        ("pad_value is the number", bw.td_all_gather, td(), {"pad_value": True}),
        ('return_counts needs mode="cat"', bw.td_all_gather, td(), {"return_counts": True}),
        ("one length per rank", bw.td_all_gather, [td(1), td(2)], {"mode": "cat", "return_counts": True}),
        ('"y" is sparse', bw.td_all_gather, td(y=torch.eye(2).to_sparse()), {}),
        ('"y" is a meta or quantized', bw.td_all_gather, td(y=torch.ones(2).view(torch.qint32)), {}),
        ('"y" is a meta', bw.td_all_gather, td(y=torch.ones(2, device="meta")), {}),
        ('"y" is an UnbatchedTensor', bw.td_all_gather, td(y=UnbatchedTensor(torch.ones(5))), {}),
        ("input[1] cannot be pickled", bw.td_all_gather, [td(), lambda: 0], {}),
        ('"y" is in only some members', bw.td_all_gather, lazy_stack([td(), td(y=torch.ones(2))]), {}),
        ("lazy stack that needs padding", bw.td_all_gather, lazy_stack([lone, pair]), {}),
        ("dst=5 is not one of", bw.td_gather, td(), {"dst": 5}),
        ("must pass data, not None", bw.td_broadcast, None, {"src": rank}),
        ("has size 3 at dim=0, but the group has 2", bw.td_all_to_all, td(3), {}),
        ("op must be", bw.td_all_reduce, td(), {"op": dist.ReduceOp.BAND}),
        ('op has no entry for "x"', bw.td_all_reduce, td(), {"op": {}}),
        ('op names "z"', bw.td_all_reduce, td(), {"op": {"x": "sum", "z": "sum"}}),
        ('"y" is complex64', bw.td_all_reduce, td(y=torch.ones(2) * 1j), {"op": "max"}),
        ('"y" is bits8', bw.td_all_reduce, td(y=torch.empty(2, dtype=torch.bits8)), {}),
        ("weight must be a finite", bw.td_all_reduce, td(), {"weight": -1}),
        ('weight applies to op "mean"', bw.td_all_reduce, td(), {"op": "sum", "weight": 1}),
    ]:
        expect((TypeError, ValueError), message, collective, value, **options)
        with pytest.raises(bw.MismatchError, match=f"invalid on rank 1: .*{re.escape(message)}"):
            collective(value, **options) if rank else collective(td())


@on_ranks(2)
def test_a_class_that_a_receiver_cannot_find_is_named(rank, world_size):
    class Local(dict):
        pass

    given = Local(x=torch.tensor(rank))
    if rank:
        with pytest.raises(bw.SchemaError, match="Local, which this rank cannot find"):
            bw.td_broadcast(None)
    else:
        bw.td_broadcast(given)
    assert bw.td_broadcast(given) == Local(x=0)


def gather_while_rank_1_is_killed(async_op):
    bw.td_all_gather(td())
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        result = bw.td_all_gather(td(100_000), async_op=async_op)
        return result.wait() if async_op else result
    except RuntimeError as error:
        return type(error)


@pytest.mark.parametrize("async_op", [False, True])
def test_a_killed_rank_makes_the_others_raise(ranks, async_op):
    survivor, killed = ranks.run(2, gather_while_rank_1_is_killed, async_op, may_die=[1], timeout=60)
    assert issubclass(survivor, RuntimeError)
    assert isinstance(killed, RankDied)
