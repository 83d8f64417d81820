import pytest
import torch
import torch.nn.functional as F
from tensordict import TensorDict

import batchwire as bw
from tests.distributed.spmd import WIRES, on_ranks


def normal(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def encoder():
    layer = torch.nn.Linear(5, 3, bias=False, dtype=torch.float64)
    layer.weight.data = normal(0, 3, 5)
    return layer


def contrastive_loss(left, right):
    return F.cross_entropy(left @ right.T, torch.arange(len(left)))


@on_ranks(1, 2, 3, wires=WIRES)
def test_a_contrastive_loss_under_ddp_gives_the_one_process_gradient(rank, world_size):
    views, alone = normal(1, 6, 2, 5), encoder()
    contrastive_loss(*alone(views).unbind(1)).backward()
    uneven = [[6], [6, 0], [1, 0, 5]][world_size - 1]
    for mode, lengths in [("stack", 6 // world_size), ("cat", uneven)]:
        model = torch.nn.parallel.DistributedDataParallel(encoder())
        left, right = model(views.split(lengths)[rank]).unbind(1)
        td = TensorDict({"left": left, "right": right, "id": torch.arange(len(left))}, [len(left)])
        everyone = bw.td_all_gather(td, mode=mode, sync_grads=True).reshape(-1)
        contrastive_loss(everyone["left"], everyone["right"]).backward()
        torch.testing.assert_close(model.module.weight.grad, alone.weight.grad)


@on_ranks(1, 3, wires=WIRES)
def test_reductions_have_the_gradients_of_plain_ones(rank, world_size):
    # The columns hold distinct values, a tie, one zero and two zeros.
    table = torch.tensor([[1.0, 4, 0, 0], [2, 4, 5, 0], [3, -1, 6, 7]], dtype=torch.float64)[:world_size]
    weights = torch.arange(1.0, world_size + 1, dtype=torch.float64)
    plain = {
        "sum": lambda x: x.sum(0),
        "mean": lambda x: weights @ x / weights.sum(),
        "prod": lambda x: x.prod(0),
        "min": lambda x: x.amin(0),
        "max": lambda x: x.amax(0),
    }
    local = {op: table[rank].clone().requires_grad_() for op in plain}
    result = bw.td_all_reduce(local, {op: op for op in plain}, weight=weights[rank], sync_grads=True)
    sum(value @ normal(rank, 4) for value in result.values()).backward()
    for op, reduce in plain.items():
        whole = table.clone().requires_grad_()
        sum(reduce(whole) @ normal(peer, 4) for peer in range(world_size)).backward()
        torch.testing.assert_close(local[op].grad, whole.grad[rank])


@on_ranks(3, wires=WIRES)
def test_ranks_may_use_different_keys_in_their_loss(rank, world_size):
    for collective in (bw.td_all_gather, bw.td_all_reduce):
        # Rank 2 has nothing that requires grad, and its loss uses a key that requires it on no rank.
        a, b = (torch.ones(2, requires_grad=rank < 2) for _ in range(2))
        result = collective(TensorDict({"a": a, "b": b, "c": torch.ones(2)}, [2]), sync_grads=True)
        (result["abc"[rank]].sum() * 3 * (rank + 1)).backward()
        if rank < 2:
            scale = 3 if collective is bw.td_all_gather else 1
            assert (a.grad.tolist(), b.grad.tolist()) == ([scale] * 2, [2 * scale] * 2)


@on_ranks(2, wires=WIRES)
def test_padding_takes_no_gradient(rank, world_size):
    x = torch.ones(1, rank + 1, requires_grad=True)
    result = bw.td_all_gather(x, mode="cat", pad_value=0, sync_grads=True, async_op=True).wait()
    result.mul_(torch.tensor([[1.0, 2], [3, 4]])).sum().backward()
    assert x.grad.tolist() == [[[2]], [[6, 8]]][rank]


@on_ranks(2)
def test_backward_through_different_calls_is_an_error(rank, world_size):
    x = torch.ones(2, requires_grad=True)
    results = [bw.td_all_gather(x, sync_grads=True) for _ in range(2)]
    with pytest.raises(bw.MismatchError, match="backward pass of td_all_gather: the forward call is number"):
        results[rank].sum().backward()
