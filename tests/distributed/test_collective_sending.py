"""`td_send` and `td_recv`."""

import contextlib
import os
import threading
import time
from unittest import mock

import pytest
import torch
import torch._lazy.ts_backend
import torch.distributed as dist
from tensordict import TensorDict

import batchwire as bw
from batchwire.collectives import channel
from tests.distributed.spmd import WIRES, assert_same, on_ranks
from tests.distributed.test_collective_native import two_gpus
from tests.distributed.test_collective_properties import draw
from tests.distributed.test_collective_rows import batch_of, draw_rows, rows_of
from tests.helpers import python


def polled(handle):
    deadline = time.monotonic() + 100
    while not handle.is_completed():
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return handle.wait()


@on_ranks(3, wires=WIRES)
def test_what_is_sent_arrives_in_order_while_a_third_rank_takes_no_part(rank, size):
    dense = [draw(seed, 0, [seed % 3]) for seed in range(12)] + [torch.arange(90_000.0).view(3, -1).T, torch.tensor(1)]
    ragged = [draw_rows(seed, 0) for seed in range(4)]
    if rank == 2:
        handles = [bw.td_send(td, 0, async_op=True) for td in dense]
        assert [bw.td_send(batch_of(rows), 0) for rows in ragged] == [None] * 4
        assert [polled(handle) for handle in reversed(handles)] == [None] * len(dense)
        assert bw.td_recv(0) == {"reply": "thanks"}
    elif rank == 0:
        handles = [bw.td_recv(2, async_op=True) for _ in dense]
        assert [rows_of(bw.td_recv(2)) for _ in ragged] == ragged
        for handle, td in reversed(list(zip(handles, dense, strict=True))):
            assert_same(polled(handle), td)
            assert handle.wait() is handle.wait()
        bw.td_send({"reply": "thanks"}, 2)
    assert bw.td_all_gather(torch.tensor(rank)).tolist() == [0, 1, 2]


@on_ranks(4)
def test_receives_from_any_rank_name_their_senders_and_mix_nothing_up(rank, size):
    group = dist.new_group([1, 2, 3])
    if rank == 1:
        handles = [bw.td_recv(return_src=True, group=group, async_op=True) for _ in range(5)]
        received = [bw.td_recv(return_src=True, group=group), *map(polled, handles)]
        found = sorted((src, td["step"], len(td["x"]), td["x"].unique().tolist()) for td, src in received)
        assert found == [(src, step, 20_000 * step + 1, [src]) for src in (2, 3) for step in range(3)]
    elif rank:
        for step in range(3):
            bw.td_send({"x": torch.full((20_000 * step + 1,), rank), "step": step}, 1, group=group)


@on_ranks(2)
def test_handles_are_not_complete_before_the_other_rank_comes(rank, size):
    if rank == 0:
        handles = [bw.td_send(torch.tensor(1), 1, async_op=True), bw.td_recv(1, async_op=True)]
        assert not any(handle.is_completed() for handle in handles)
    dist.barrier()
    if rank == 0:
        assert list(map(polled, handles)) == [None, 2]
    else:
        bw.td_send(bw.td_recv() + 1, 0)


@on_ranks(2)
def test_tensors_arrive_on_the_senders_type_of_device_unless_one_is_named(rank, size):
    with contextlib.suppress(RuntimeError):  # a reused process has set it up already
        torch._lazy.ts_backend.init()
    td = TensorDict({"x": torch.arange(4.0)}, [4], device="cpu")
    for device in (None, "cpu"):
        if rank:
            bw.td_send(td.to("lazy"), 0)
        else:
            result = bw.td_recv(1, device=device, async_op=True).wait()
            assert {result.device.type, result["x"].device.type} == {device or "lazy"}
            assert_same(result.cpu(), td)


@on_ranks(2, wires=("inline", "native"))
def test_what_cannot_be_sent_raises_on_both_ranks_and_the_next_send_arrives(rank, size):
    for name, call in ("dst", lambda peer: bw.td_send(torch.ones(1), peer)), ("src", bw.td_recv):
        with pytest.raises(ValueError, match=f"{name}=2 is not one of the group's global ranks"):
            call(2)
        with pytest.raises(ValueError, match=f"{name}={rank} is this rank"):
            call(rank)
    if rank:
        with pytest.raises(bw.SchemaError, match='"lock" cannot be pickled'):
            bw.td_send({"lock": threading.Lock()}, 0)
        bw.td_send(torch.tensor(5), 0)
    else:
        with pytest.raises(bw.MismatchError, match='td_send is invalid on rank 1: SchemaError: "lock" cannot'):
            bw.td_recv(1)
        assert bw.td_recv(1) == 5


@on_ranks(2, wires=("native",))
def test_a_receive_from_any_rank_is_refused_off_gloo(rank, size):
    with pytest.raises(ValueError, match=r'pass src=, or give .* dist.new_group\(backend="gloo"\)'):
        bw.td_recv()


@on_ranks(2)
def test_a_receiver_that_forgot_set_device_is_told_and_loses_nothing(rank, size):
    if rank == 0:
        bw.td_send(torch.tensor(5), 1)
        return
    facts = channel._Facts(range(2), rank, "cuda:nccl")
    told = pytest.raises(bw.MismatchError, match=r"would use cuda:0.*torch.cuda.set_device")
    with mock.patch.dict(channel._FACTS, {dist.group.WORLD: facts}), two_gpus(rank, 0), told:
        bw.td_recv(0)
    assert bw.td_recv(0) == 5


def end_with_an_open_receive(store):
    child = os.fork()
    dist.init_process_group("gloo", f"file://{store}", rank=int(not child), world_size=2)
    if child:
        bw.td_recv(async_op=True)
    dist.barrier()
    if child:
        os.waitpid(child, 0)
    else:
        os._exit(0)


@pytest.mark.slow
def test_an_open_receive_from_any_rank_lets_its_process_end(tmp_path):
    """The group's timeout is 30 minutes, which is longer than `python` waits."""
    python("-c", f"from {__name__} import end_with_an_open_receive as run; run({str(tmp_path / 'store')!r})")
