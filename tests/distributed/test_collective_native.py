"""What reaches a backend other than gloo, and what a call costs as the ranks grow."""

import contextlib
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from tensordict import TensorDict

import batchwire as bw
from batchwire.collectives import channel, handshake
from batchwire.collectives.messages import Messages
from tests.distributed.spmd import assert_same, forced, on_ranks
from tests.distributed.test_collective_properties import check_moves, check_reductions

ROOT = Path(__file__).parents[2]
COUNTING = runpy.run_path(str(ROOT / "benchmarks" / "collective_calls.py"))


@contextlib.contextmanager
def counting_reads():
    """Yields a mock that is called whenever the host reads a handshake's buffer."""
    reads = mock.Mock()
    with (
        mock.patch.object(Messages, "read", lambda *args, real=Messages.read: reads() and real(*args)),
        mock.patch.object(handshake, "read", lambda *args, real=handshake.read: reads() and real(*args)),
    ):
        yield reads


def test_the_manual_has_the_calls_and_bytes_that_the_fake_backend_counts():
    table = COUNTING["table"]()
    assert table.count("2 calls") == 8 * 3
    assert table in (ROOT / "docs" / "collectives.md").read_text()


def test_calls_reads_and_python_work_do_not_grow_with_the_ranks_nor_calls_with_the_leaves():
    def costs(size, leaves):
        td, found = TensorDict({f"k{index}": torch.zeros(256, 2) for index in range(leaves)}, [256, 2]), {}
        with COUNTING["fake_ranks"](size):
            for name, operation in COUNTING["OPERATIONS"].items():
                with COUNTING["BackendCalls"]() as calls, counting_reads() as reads:
                    operation(td)
                unseen, python = td.clone().rename_key_("k0", f"{name} {size} {leaves}"), []  # No cache knows it.
                sys.setprofile(lambda frame, event, _, note=python.append: note(frame.f_code.co_filename))
                try:
                    operation(unseen)
                finally:
                    sys.setprofile(None)
                found[name] = len(calls.nbytes), reads.call_count, sum("collectives" in file for file in python)
        return found

    few, many = costs(32, 2), costs(256, 2)
    assert few == many
    assert {cost[:2] for cost in [*many.values(), *costs(32, 30).values()]} == {(2, 1)}


@on_ranks(2)
def test_a_small_checked_call_in_a_small_group_is_one_exchange(rank, world_size):
    many = TensorDict({f"k{index}": torch.ones(256) for index in range(64)}, [256])
    mixed = [TensorDict({"x": torch.ones(rank + 1), "s": "text"}, [rank + 1]), {"y": torch.ones(3)}]
    with forced("gathered") as calls:
        bw.td_all_gather(many)
        bw.td_all_reduce(many)
        bw.td_all_gather(mixed, mode="cat")
        bw.td_broadcast(None if rank else mixed)
    assert calls == ["all-gather"] * 4


@on_ranks(3, 4)
def test_uneven_ranks_cost_two_more_calls_and_reads_and_a_lone_long_one_pads_nothing(rank, world_size):
    for lengths, last in [([5, 4, 3, 4], "all-gather"), ([0, 9000, 1, 0], "all-reduce")]:
        tds = [TensorDict(x=torch.arange(n) + n, y=torch.ones(n, 3).half(), batch_size=[n]) for n in lengths]
        with forced("native") as calls, counting_reads() as reads:
            assert_same(bw.td_all_gather(tds[rank], mode="cat"), torch.cat(tds[:world_size]))
        assert (calls, reads.call_count) == (["all-reduce", "all-gather", "all-gather", last], 3)


@on_ranks(3)
def test_a_rank_hears_only_of_its_own_piece_of_an_uneven_split(rank, world_size):
    with forced("native") as calls:
        result = bw.td_all_to_all(torch.arange(4) + 10 * rank, mode="cat", dst=[rank, 0, 2, 0])
    assert result.tolist() == [[0, 1, 3, 11, 13, 21, 23], [10], [2, 12, 20, 22]][rank]
    assert calls == ["all-reduce", "all-gather", "all-to-all", "all-to-all"]


@on_ranks(3, wires=("gathered",))
def test_large_inputs_and_long_notes_in_a_small_nccl_group(rank, world_size):
    tds = [TensorDict(x=torch.full((2, 30_000), 1.0 + peer), batch_size=[2]) for peer in range(world_size)]
    assert bw.td_all_reduce(tds[rank], "sum")["x"].eq(6).all()
    result = bw.td_all_gather(tds[rank].set("text", "x" * 80_000 * (rank == 1)))
    assert result["x"][:, 1, -1].tolist() == [1, 2, 3]
    assert [len(texts[0]) for texts in result.get("text").tolist()] == [0, 80_000, 0]


@on_ranks(2)
def test_an_unchecked_call_reads_nothing(rank, world_size):
    operations = [bw.td_all_gather, bw.td_gather, bw.td_all_reduce, bw.td_reduce]
    operations += [bw.td_reduce_scatter, bw.td_all_to_all]
    for wire, more in [("gathered", [bw.td_broadcast, bw.td_scatter]), ("native", [])]:
        with forced(wire), counting_reads() as reads:
            for width in (4, 20_000):
                x = torch.ones(width, 2, dtype=torch.int16).T
                for operation in operations + more:
                    operation(TensorDict({"x": x, "flag": x[:, 0] > 0}, [2]), check=False)
        assert reads.call_count == 0


@on_ranks(3)
def test_a_large_gloo_group_uses_gloos_collectives(rank, world_size):

    with (
        mock.patch.object(channel, "_SMALL_GROUP", 2),
        mock.patch.object(dist.ProcessGroup, "send", side_effect=AssertionError("a message")),
    ):
        check_moves(list(range(world_size)))
        check_reductions(list(range(world_size)))


@contextlib.contextmanager
def two_gpus(local_rank, current):
    with (
        mock.patch.dict(os.environ, LOCAL_RANK=str(local_rank)),
        mock.patch.multiple(
            torch.cuda, device_count=lambda: 2, current_device=lambda: current, is_initialized=lambda: True
        ),
    ):
        yield


@pytest.mark.parametrize(
    ("local_rank", "current", "leaves", "bound", "lacks", "used"),
    [
        (1, 0, [], None, True, 1),
        (1, 0, ["cpu"], None, True, 1),
        (1, 1, [], None, False, 1),
        (0, 0, [], None, False, 0),
        (1, 0, ["cuda:1"], None, False, 1),
        (1, 0, [], "cuda:0", False, 0),
        (5, 0, [], None, False, 0),  # The launcher has hidden the other ranks' devices.
    ],
)
def test_only_a_rank_that_falls_back_on_another_ranks_gpu_lacks_a_device(
    local_rank, current, leaves, bound, lacks, used
):
    group = mock.Mock(bound_device_id=bound and torch.device(bound))
    with mock.patch.dict(channel._FACTS, {group: channel._Facts(range(8), 1, "cuda:nccl")}):
        link, devices = channel.Channel(group), set(map(torch.device, leaves))
    with two_gpus(local_rank, current):
        assert (link.lacks_device(devices), link.device(False, devices)) == (lacks, torch.device("cuda", used))


@on_ranks(2, wires=("inline", "native"))
def test_every_rank_hears_that_one_forgot_set_device(rank, world_size):
    # Rank 0's leaves count as a GPU's. The headers travel on the CPU, so the error comes before any use of CUDA.
    facts = channel._Facts(range(2), rank, "cpu:gloo,cuda:nccl")
    given = None if rank else torch.ones(2)
    with mock.patch.dict(channel._FACTS, {dist.group.WORLD: facts}):
        with two_gpus(rank, 0):
            assert bw.td_broadcast(given).tolist() == [1, 1]
        with mock.patch.object(channel.Channel, "accelerates", return_value=rank == 0):
            with two_gpus(rank, 0), pytest.raises(bw.MismatchError, match=r"rank 1 would use cuda:0.*set_device"):
                bw.td_broadcast(given)
            with two_gpus(rank, rank):
                assert bw.td_broadcast(None if rank else {"step": 3}) == {"step": 3}
