"""Random schemas, against torch.stack, torch.cat and plain reductions."""

import random

import torch
import torch.distributed as dist
from tensordict import TensorDict

import batchwire as bw
from tests.distributed.spmd import WIRES, assert_same, on_ranks

EXACT = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
REAL = [*EXACT, torch.float16, torch.bfloat16, torch.float32, torch.float64]
EVERY = [*REAL, torch.uint16, torch.uint32, torch.uint64, torch.complex64, torch.complex128]
EVERY += [torch.float8_e4m3fn, torch.float8_e5m2]
SEEDS = range(12)


def draw(seed, rank, batch_size, dtypes=EVERY):
    """The seed fixes the schema. The rank fixes the values, the strides and the order of the keys."""
    schema, this_rank = random.Random(seed), random.Random(f"{seed} {rank}")
    generator = torch.Generator().manual_seed(this_rank.getrandbits(32))

    def sides():
        return [schema.choice([0, 1, 2, 2, 3, 3, 7]) for _ in range(schema.randrange(3))]

    def tensor(shape):
        dtype = schema.choice(dtypes)
        values = torch.randint(0, 4, (*shape, 2), generator=generator).to(dtype)
        if dtype.is_complex:
            values = (values * (1 + 2j)).conj()
        return values[..., 0] if this_rank.random() < 0.5 else values[..., 0].contiguous()

    def tensordict(batch_size, depth):
        items = [(f"k{index}", tensor([*batch_size, *sides()])) for index in range(schema.randrange(6))]
        if items and schema.random() < 0.5:
            items.append(("alias", items[0][1]))
        if depth and schema.random() < 0.6:
            items.append(("nested", tensordict([*batch_size, *sides()[:1]], depth - 1)))
        this_rank.shuffle(items)
        return TensorDict(dict(items), batch_size)

    return tensordict(batch_size, 2)


def leafwise(function, tds, batch_function=None):
    """Apply a function of a list of tensors to each key, with no help from tensordict's own operations."""
    if isinstance(tds[0], torch.Tensor):
        return function(tds)
    batch_size = (batch_function or function)([torch.zeros(td.batch_size) for td in tds]).shape
    items = {key: leafwise(function, [td.get(key) for td in tds], batch_function) for key, _ in tds[0].items()}
    return TensorDict(items, batch_size)


def check_moves(members, group=None):
    rank, size = members.index(dist.get_rank()), len(members)
    for seed in SEEDS:
        shapes = random.Random(seed)
        root, dim = seed % size, seed % 2
        options = {"group": group, "check": seed % 3 > 0}
        batch_size = [shapes.randrange(1, 4) for _ in range(shapes.randrange(dim, 3))]
        tds = [draw(seed, peer, batch_size) for peer in range(size)]
        stacked = leafwise(lambda parts, dim=dim: torch.stack(parts, dim), tds)
        assert_same(bw.td_all_gather(tds[rank], dim=dim, **options), stacked)
        gathered = bw.td_gather(tds[rank], members[root], dim=dim, **options)
        if rank == root:
            assert_same(gathered, stacked)
        else:
            assert gathered is None
        passes = rank == root or rank % 2
        assert_same(bw.td_broadcast(tds[rank] if passes else None, members[root], **options), tds[root])
        assert_same(bw.td_scatter(stacked if passes else None, members[root], dim=dim, **options), tds[rank])
        assert_same(tds[rank], draw(seed, rank, batch_size))

        tds = [draw(seed, peer, [size, 2]) for peer in range(size)]
        expected = leafwise(lambda parts: torch.stack([part[rank] for part in parts]), tds)
        assert_same(bw.td_all_to_all(tds[rank], **options), expected)

        lengths = [shapes.randrange(6) if seed % 4 else 3 for _ in range(size)]
        tds = [draw(seed, peer, [2] * dim + [length]) for peer, length in enumerate(lengths)]
        options |= {"mode": "cat", "dim": dim}
        result, counts = bw.td_all_gather(tds[rank], return_counts=True, **options)
        assert_same(result, leafwise(lambda parts, dim=dim: torch.cat(parts, dim), tds))
        assert counts == lengths

        def pieces(parts, dim=dim):
            return torch.cat([part.tensor_split(size, dim)[rank] for part in parts], dim)

        assert_same(bw.td_all_to_all(tds[rank], **options), leafwise(pieces, tds))
        scattered = bw.td_scatter(tds[root] if rank == root else None, members[root], **options)
        assert_same(scattered, leafwise(pieces, [tds[root]]))


def plain_reduction(op, parts):
    stacked = torch.stack(parts)
    if op in ("min", "max"):
        return getattr(stacked, f"a{op}")(0)
    if stacked.dtype in EXACT:
        return getattr(stacked.double() if op == "mean" else stacked.long(), op)(0)
    return getattr(stacked.double(), op)(0).to(stacked.dtype)


def check_reductions(members, group=None):
    rank, size = members.index(dist.get_rank()), len(members)
    for seed in range(15):
        op, root = ["mean", "sum", "prod", "min", "max"][seed % 5], seed % size
        options = {"op": op, "group": group, "check": seed % 3 > 0}
        batch_size = [size if seed % 2 else 5]
        tds = [draw(seed, peer, batch_size, REAL) for peer in range(size)]
        expected = leafwise(lambda parts, op=op: plain_reduction(op, parts), tds)
        assert_same(bw.td_all_reduce(tds[rank], **options), expected)
        reduced = bw.td_reduce(tds[rank], members[root], **options)
        if rank == root:
            assert_same(reduced, expected)
        else:
            assert reduced is None
        if seed % 2:
            assert_same(bw.td_reduce_scatter(tds[rank], **options), expected[rank])
        else:
            piece = leafwise(lambda parts: parts[0].tensor_split(size)[rank], [expected])
            assert_same(bw.td_reduce_scatter(tds[rank], mode="cat", **options), piece)
        assert_same(tds[rank], draw(seed, rank, batch_size, REAL))


@on_ranks(1, 2, 3, 4, wires=WIRES)
def test_moves_agree_with_stack_and_cat(rank, world_size):
    check_moves(list(range(world_size)))


@on_ranks(1, 2, 3, 4, wires=WIRES)
def test_reductions_agree_with_plain_ones(rank, world_size):
    check_reductions(list(range(world_size)))


@on_ranks(4, wires=("inline", "direct"))
def test_a_subgroup_without_rank_0(rank, world_size):
    group = dist.new_group([1, 3])
    if rank in (1, 3):
        check_moves([1, 3], group)
        check_reductions([1, 3], group)


@on_ranks(3)
def test_inputs_too_large_for_the_handshake(rank, world_size):
    def make(peer):
        wide = torch.arange(3 * 700_001, dtype=torch.float32).view(3, -1) + peer
        return TensorDict({"wide": wide, "strided": wide[:, ::2], "label": torch.full((3,), peer)}, [3])

    tds = [make(peer) for peer in range(world_size)]
    assert (bw.td_all_gather(tds[rank], dim=1) == torch.stack(tds, 1)).all()
    assert (bw.td_all_reduce(tds[rank], "sum") == tds[0] + tds[1] + tds[2]).all()
    assert (bw.td_broadcast(tds[2] if rank == 2 else None, src=2) == tds[2]).all()


@on_ranks(2)
def test_gather_adds_a_dimension_and_reduce_keeps_the_batch_size(rank, world_size):
    def make(peer):
        generator = torch.Generator().manual_seed(peer)
        a, b = torch.rand(10, 1, 3, generator=generator), torch.rand(10, 2, 7, generator=generator)
        return TensorDict({"a": a, "b": b}, [10])

    gathered, reduced = bw.td_all_gather(make(rank)), bw.td_all_reduce(make(rank))
    assert (gathered.batch_size, reduced.batch_size) == ((2, 10), (10,))
    assert_same(gathered, torch.stack([make(0), make(1)]))
    assert_same(reduced, (make(0) + make(1)) / 2)
