import math

import torch
import torch.distributed as dist
from tensordict import TensorDict

import batchwire as bw
from tests.distributed.spmd import assert_same, forced, on_ranks

DELIVERIES = ("inline", "direct", "native")


@on_ranks(2, wires=DELIVERIES)
def test_each_dtype_gives_the_exact_answer(rank, world_size):
    for op, dtype, inputs, answer, answer_dtype in [
        ("mean", torch.int64, [1, 2], 1.5, torch.float64),
        ("mean", torch.int32, [2**30 + 1, 2**30 + 3], 2**30 + 2, torch.float64),
        ("mean", torch.bool, [True, False], 0.5, torch.float64),
        ("mean", torch.float16, [40000, 40000], 40000, torch.float16),
        ("mean", torch.float8_e4m3fn, [448, 448], 448, torch.float8_e4m3fn),
        ("mean", torch.complex64, [1j, 3], 1.5 + 0.5j, torch.complex64),
        ("sum", torch.uint8, [200, 200], 400, torch.int64),
        ("sum", torch.bool, [True, True], 2, torch.int64),
        ("sum", torch.uint32, [2**32 - 1, 1], 2**32, torch.int64),
        ("sum", torch.uint64, [2**63, 1], 2**63 + 1, torch.uint64),
        ("prod", torch.int16, [-300, 300], -90000, torch.int64),
        ("min", torch.bool, [True, False], False, torch.bool),
        ("max", torch.bool, [True, False], True, torch.bool),
        ("min", torch.int16, [-300, 7], -300, torch.int16),
        ("min", torch.float16, [-2, -math.inf], -math.inf, torch.float16),
        ("max", torch.float64, [-2, -0.5], -0.5, torch.float64),
        ("max", torch.float8_e5m2, [-2, 3], 3, torch.float8_e5m2),
        ("prod", torch.complex128, [1 + 2j, 3j], -6 + 3j, torch.complex128),
        ("max", torch.uint16, [65535, 1], 65535, torch.uint16),
        ("max", torch.uint64, [2**63 + 5, 1], 2**63 + 5, torch.uint64),
        (dist.ReduceOp.AVG, torch.float32, [1, 2], 1.5, torch.float32),
        (dist.ReduceOp(dist.ReduceOp.PRODUCT), torch.float32, [3, 2], 6, torch.float32),
    ]:
        result = bw.td_all_reduce(torch.tensor(inputs[rank], dtype=dtype), op)
        assert_same(result, torch.tensor(answer, dtype=answer_dtype))
        result = bw.td_reduce_scatter(torch.tensor([inputs[rank]] * 2, dtype=dtype), op)
        assert_same(result, torch.tensor(answer, dtype=answer_dtype))


@on_ranks(3, wires=DELIVERIES)
def test_half_precision_is_accumulated_in_float32(rank, world_size):
    assert bw.td_all_reduce(torch.tensor([256, 1, 1][rank], dtype=torch.bfloat16), "sum") == 258


@on_ranks(3, wires=DELIVERIES)
def test_nan_propagates_from_any_rank(rank, world_size):
    values = torch.ones(world_size + 1)
    values[rank] = -math.nan if rank else math.nan
    for op in ("mean", "sum", "prod", "min", "max"):
        assert bw.td_all_reduce(values, op).isnan().tolist() == [True, True, True, False]


@on_ranks(2, wires=DELIVERIES)
def test_an_op_per_key(rank, world_size):
    value = torch.tensor(2.0 + rank)
    td = TensorDict({"loss": value, "time": {"low": value, "high": value, "peak": value}})
    result = bw.td_all_reduce(td, {"loss": "sum", "time": "max", ("time", "low"): "min"})
    assert result.to_dict() == {"loss": 5, "time": {"low": 2, "high": 3, "peak": 3}}


@on_ranks(3, wires=DELIVERIES)
def test_a_weighted_mean_is_the_mean_of_all_samples(rank, world_size):
    samples = torch.arange(7, dtype=torch.float64) ** 2
    local = samples.split([5, 0, 2])[rank]
    td = TensorDict({"mean": local.mean(), "count": torch.tensor(len(local))})
    result = bw.td_all_reduce(td, {"mean": "mean", "count": "sum"}, weight=td["count"], check=False)
    assert result.to_dict() == {"mean": samples.mean(), "count": 7}
    assert bw.td_all_reduce(torch.ones(1), weight=0).isnan()


@on_ranks(4)
def test_a_small_group_sums_in_rank_order(rank, world_size):
    parts = [torch.randn(999, generator=torch.Generator().manual_seed(peer)) * 10**peer for peer in range(4)]
    for wire in ("inline", "direct", "gathered"):
        with forced(wire):
            assert_same(bw.td_all_reduce(parts[rank]), (parts[0] + parts[1] + parts[2] + parts[3]) / 4)


@on_ranks(4, wires=("native",))
def test_the_backends_sum_gives_every_rank_the_same_bits(rank, world_size):
    parts = [torch.randn(999, generator=torch.Generator().manual_seed(peer)) * 10**peer for peer in range(4)]
    mean = bw.td_all_reduce(parts[rank])
    torch.testing.assert_close(mean, torch.stack(parts).double().mean(0).float(), rtol=0, atol=1e-3)
    assert_same(bw.td_all_gather(mean), mean.expand(4, -1))
