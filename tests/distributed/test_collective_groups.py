"""Groups, handles, and what reaches the backend."""

import contextlib
import random
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch._lazy.ts_backend
import torch.distributed as dist
from tensordict import TensorDict
from torch.distributed.device_mesh import DeviceMesh

import batchwire as bw
from batchwire.collectives import channel
from tests.distributed.spmd import WIRES, assert_same, on_ranks


def test_with_no_process_group_each_operation_acts_as_on_one_rank():
    td = TensorDict({"x": torch.rand(4, 2)}, [4])
    stacked = td.unsqueeze(0)
    for operation, given, expected in [
        (bw.td_all_gather, td, stacked),
        (bw.td_gather, td, stacked),
        (bw.td_all_reduce, td, td),
        (bw.td_reduce, td, td),
        (bw.td_broadcast, td, td),
        (bw.td_scatter, stacked, td),
        (bw.td_reduce_scatter, stacked, td),
        (bw.td_all_to_all, stacked, stacked),
    ]:
        assert_same(operation(given), expected)
        assert_same(operation(given, async_op=True).wait(), expected)


def test_the_collectives_import_nothing_heavy():
    code = "import sys, batchwire.collectives; print(*{'numba', 'pyarrow', 'lightning'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@on_ranks(4)
def test_meshes_and_ranks_outside_the_group(rank, world_size):
    value, mesh = torch.tensor(rank), DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))
    assert bw.td_all_gather(value, group=mesh["dp"]).tolist() == [rank % 2, rank % 2 + 2]
    with pytest.raises(ValueError, match="2-D DeviceMesh"):
        bw.td_all_gather(value, group=mesh)
    with pytest.raises(TypeError, match="group must be"):
        bw.td_all_gather(value, group=[0, 1])
    for group in (dist.new_group([2, 3]), DeviceMesh("cpu", [2, 3])):
        if rank < 2:
            with pytest.raises(ValueError, match=f"rank {rank} is not in the group"):
                bw.td_all_gather(value, group=group)
        else:
            with pytest.raises(bw.MismatchError, match="src is 2 on rank 2 but 3 on rank 3"):
                bw.td_broadcast(value, src=rank, group=group)


@on_ranks(2)
def test_a_fabric_stands_for_its_ranks(rank, world_size):
    from lightning.fabric import Fabric

    value = torch.tensor(rank)
    assert bw.td_all_gather(value, group=Fabric(accelerator="cpu", devices=2)).tolist() == [0, 1]
    assert bw.td_all_gather(value, group=Fabric(accelerator="cpu", devices=1)).tolist() == [rank]


@on_ranks(3, wires=WIRES)
def test_handles_mix_with_other_calls_and_are_waited_in_any_order(rank, world_size):
    pending = []
    for step in range(6):
        length = 9_000 if step % 2 else 2
        value = torch.full((length,), 10 * step + rank)
        everyone = torch.stack([value - rank + peer for peer in range(world_size)])
        pending += [
            (bw.td_all_gather(value, async_op=True), everyone),
            (bw.td_all_reduce(value, "sum", async_op=True, check=step < 3), everyone.sum(0)),
            (bw.td_broadcast(value if rank == 1 else None, 1, async_op=True), everyone[1]),
        ]
        failing = bw.td_all_gather(value[: length // (rank + 1)], async_op=True)
        theirs = torch.tensor(step)
        dist.all_reduce(theirs)
        assert theirs == 3 * step
        assert torch.equal(bw.td_all_reduce(value, "max"), everyone[2])
        with pytest.raises(bw.MismatchError):
            failing.wait()
    random.Random(rank).shuffle(pending)
    for handle, expected in pending:
        assert torch.equal(handle.wait(), expected)
        assert handle.wait() is handle.wait()


@on_ranks(2, wires=("inline", "direct"))
def test_an_async_call_returns_before_the_other_ranks_make_it(rank, world_size):
    signal = torch.zeros(1)
    if rank == 1:
        dist.recv(signal, 0)
    handle = bw.td_all_gather(torch.arange(rank + 1), mode="cat", async_op=True)
    if rank == 0:
        dist.send(signal, 1)
    assert handle.wait().tolist() == [0, 0, 1]


@on_ranks(2, wires=("native",))
def test_the_collectives_of_older_torch_serve_too(rank, world_size):
    with mock.patch.multiple(dist, all_gather_single=None, reduce_scatter_single=None, create=True):
        assert bw.td_all_gather(torch.tensor(rank)).tolist() == [0, 1]
        assert bw.td_reduce_scatter(torch.tensor([rank, 5]), "sum") == [1, 10][rank]


@pytest.mark.parametrize(
    ("config", "header", "for_gpu_leaves", "tagged"),
    [
        ("cpu:gloo,cuda:gloo", "cpu", "cpu", True),
        ("cuda:nccl", "cuda:1", "cuda:1", False),
        ("cpu:gloo,cuda:nccl", "cpu", "cuda:1", False),
    ],
)
def test_buffers_go_on_the_backends_device(config, header, for_gpu_leaves, tagged):
    with mock.patch.object(channel, "_ALONE", channel._Facts([0], 0, config)):
        link, leaves = channel.Channel(None), {torch.device("cuda:1")}
    assert str(link.device(False, leaves)) == header
    assert str(link.device(link.accelerates(leaves), leaves)) == for_gpu_leaves
    assert link.tagged == tagged


@on_ranks(2, wires=("inline", "direct"))
def test_results_are_on_the_inputs_device_when_the_backend_needs_another(rank, world_size):
    # The lazy device stands in for a GPU: it holds real values and refuses to mix with the CPU.
    with contextlib.suppress(RuntimeError):  # a reused process has set it up already
        torch._lazy.ts_backend.init()
    td = TensorDict({"x": torch.arange(60.0).view(2, 30) + rank, "n": {"y": torch.arange(2)}}, [2])
    operations = [bw.td_all_gather, bw.td_all_reduce, bw.td_broadcast, bw.td_scatter]
    for operation in [*operations, bw.td_reduce_scatter, bw.td_all_to_all]:
        result = operation(td.to("lazy"), async_op=True).wait()
        assert {result.device.type, result["x"].device.type, result["n", "y"].device.type} == {"lazy"}
        assert_same(result.cpu(), operation(td))


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@on_ranks(2)
def test_a_large_gather_needs_little_more_than_its_result(rank, world_size):
    td = TensorDict({key: torch.ones(2048, 4096) for key in "ab"}, [2048, 4096])
    bw.td_all_gather(td[:64])
    for dim in (0, 1):
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's own peak
        before = resident_bytes("VmRSS")
        result = bw.td_all_gather(td, mode="cat", dim=dim)
        assert 0.9 < (resident_bytes("VmHWM") - before) / result.bytes() <= 1.25
        del result


@on_ranks(2, 3)
def test_reused_buffers_serve_any_mode_and_leave_earlier_results_alone(rank, world_size):
    results = []
    for step in range(6):
        with torch.inference_mode(step % 2 == 0):
            td = TensorDict({"x": torch.full((2,), 10.0 * step + rank), "s": "text" * (6 - step)}, [2])
            asynchronous = (step + rank) % 3 == 0  # Ranks need not agree on this.
            gathered = bw.td_all_gather(td, async_op=asynchronous)
            results.append((gathered.wait() if asynchronous else gathered, bw.td_all_reduce(td, "min")))
    for step, (gathered, least) in enumerate(results):
        assert gathered["x"][:, 0].tolist() == [10 * step + peer for peer in range(world_size)]
        assert (least["x"].tolist(), least["s"]) == ([10 * step] * 2, "text" * (6 - step))
