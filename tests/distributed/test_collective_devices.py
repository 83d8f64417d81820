"""The code for buffers on a device, on a pretended GPU whose tensors are marked ones on the CPU."""

import contextlib
import inspect
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import batchwire as bw
from tests.distributed.spmd import assert_same, forced, on_ranks

GPU = torch.device("cuda:0")


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


class PretendedGpu(TorchFunctionMode):
    """Refuses to mix devices, to show NumPy the GPU's memory, or to give the backend the CPU's. It counts reads."""

    reads = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        places = {on_gpu(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        gpu = True in places
        if gpu and getattr(func, "__self__", None) is torch.Tensor.device:
            return GPU
        if func is torch.Tensor.cpu or (func is torch.Tensor.to and isinstance(args[1], torch.device)):
            wanted = func is torch.Tensor.to and args[1].type == "cuda"
            self.reads += gpu and not wanted
            result, gpu = args[0] if wanted == gpu else args[0].clone(), wanted
        elif func is torch.Tensor.copy_:
            self.reads += on_gpu(args[1]) and not on_gpu(args[0])
            return func(*args, **kwargs)
        else:
            assert len(places) < 2, f"{func} mixes devices"
            assert not (gpu and func in (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.item))
            assert gpu or "distributed" not in str(getattr(func, "__module__", "")), "a buffer on the CPU"
            if kwargs.get("device"):
                gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
            result = func(*args, **kwargs)
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                leaf.untyped_storage().on_gpu = gpu
        return result


@contextlib.contextmanager
def nccl_on_a_pretended_gpu(wire):
    with (
        forced(wire),
        mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
        mock.patch.object(torch.cuda, "current_device", return_value=0),
        PretendedGpu() as mode,
    ):
        yield mode


@pytest.mark.skipif(
    "handle_torch_function" not in inspect.getsource(dist.broadcast),
    reason="this torch hides its broadcast",
)
@on_ranks(3)
def test_buffers_are_on_the_gpu_results_on_the_inputs_devices_and_reads_are_few(rank, world_size):
    def make(device):
        x = torch.arange(21.0).view(3, 7) + rank
        return {"x": x.to(device), "flag": (x[:, 0] > 7).to(device), "host": x[:, :2].to(torch.int16)}

    def uneven(td):
        return {key: leaf[: rank + 1] for key, leaf in td.items()}

    def in_place(td):
        return bw.td_all_reduce(td, "max", out=td)

    operations = [bw.td_all_gather, bw.td_all_reduce, bw.td_scatter, bw.td_reduce_scatter, bw.td_all_to_all, in_place]
    operations += [
        lambda td: bw.td_broadcast(None if rank else td),
        lambda td: bw.td_broadcast(td, out=td),
        lambda td: bw.td_gather(uneven(td), mode="cat") or td,
        lambda td: bw.td_all_gather(uneven(td), mode="cat", async_op=True).wait(),
        lambda td: bw.td_all_to_all(td, mode="cat", dst=[rank, 0, 2]),
    ]
    for operation in operations:
        expected = operation(make(torch.device("cpu")))
        for wire in ("gathered", "native"):
            with nccl_on_a_pretended_gpu(wire) as gpu:
                result = operation(make(GPU))
            assert {key: on_gpu(leaf) for key, leaf in result.items()} == {"x": True, "flag": True, "host": False}
            for key, leaf in expected.items():
                assert_same(result[key], leaf)
            # The vote, the headers, the notes, and the leaf on the CPU.
            assert gpu.reads <= 4 or wire == "gathered"
