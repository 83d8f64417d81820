import pytest
import torch
import torch.distributed as dist
from tensordict import TensorDict

import batchwire as bw
from tests.distributed.spmd import assert_same, forced

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_one_gpu_as_over_nccl(wire, width):
    with forced(wire, torch.device("cuda", dist.get_rank() % torch.cuda.device_count())):
        on_gpus("gloo", width)


def on_gpus(backend, width):
    rank, size = dist.get_rank(), dist.get_world_size()
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    group = dist.new_group(backend=backend)

    def make(peer):
        x = torch.arange(size * width, dtype=torch.float32).view(size, width) + peer
        return TensorDict({"x": x, "small": x[:, :2].to(torch.int16), "flag": x[:, 0] > 0}, [size])

    tds = [make(peer) for peer in range(size)]
    stacked = torch.stack(tds)
    for place in (device, torch.device("cpu")):
        local = tds[rank].to(place)
        for result, expected in [
            (bw.td_all_gather(local, group=group), stacked),
            (bw.td_all_gather(local, group=group, check=False, async_op=True).wait(), stacked),
            (
                bw.td_all_gather(local[:rank], mode="cat", group=group),
                torch.cat([td[:peer] for peer, td in enumerate(tds)]),
            ),
            (bw.td_all_reduce(local, "max", group=group), tds[-1]),
            (bw.td_reduce_scatter(local, "max", group=group), tds[-1][rank]),
            (bw.td_broadcast(None if rank else local, group=group), tds[0]),
            (bw.td_all_to_all(local, group=group), stacked[:, rank]),
        ]:
            assert {leaf.device for leaf in result.values()} == {place}
            assert_same(result.cpu(), expected)

    for collective, expected in [(bw.td_all_reduce, stacked["x"].mean(0)), (bw.td_broadcast, tds[0]["x"])]:
        x = tds[rank]["x"].to(device)
        assert_same(collective(x, out=x, group=group).cpu(), expected)

    x = tds[rank]["x"].to(device).requires_grad_()
    torch.cuda.set_sync_debug_mode("default" if backend == "gloo" else "error")
    bw.td_all_gather(x, group=group, sync_grads=True, check=False).sum().backward()
    torch.cuda.set_sync_debug_mode("default")
    assert x.grad.eq(size).all()
    dist.destroy_process_group(group)


@pytest.mark.parametrize("width", [4, 100_000])
@pytest.mark.parametrize("backend", ["gloo", "nccl", "cpu:gloo,cuda:nccl"])
def test_results_are_right_and_on_the_inputs_device(ranks, backend, width):
    size = 2 if backend == "gloo" else min(torch.cuda.device_count(), 2)  # NCCL needs a GPU for each rank.
    ranks.run(size, on_gpus, backend, width)


@pytest.mark.parametrize("width", [4, 100_000])
@pytest.mark.parametrize("wire", ["gathered", "native"])
def test_two_ranks_keep_their_buffers_on_a_gpu_that_they_may_share(ranks, wire, width):
    ranks.run(2, on_one_gpu_as_over_nccl, wire, width)
