"""On any backend but gloo, and in large groups, tensors travel packed, in the backend's own collectives.

The backend sees flat, contiguous buffers on its device. They are bytes, except in a reduction. Where all ranks' pieces
have one shape, nothing here loops over the ranks.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import torch.distributed as dist

from batchwire.collectives import arithmetic
from batchwire.collectives.bundle import as_bytes
from batchwire.collectives.channel import Gathering
from batchwire.collectives.delivery import packing
from batchwire.collectives.delivery.buckets import Bucket, buckets, overlapped
from batchwire.collectives.handshake import Handshake, Rounds
from batchwire.collectives.outputs import allocate
from batchwire.collectives.routes import Move, copy_all
from batchwire.collectives.shapes import Index

_BUCKET_BYTES = 256 << 20, 256 << 20
"""The size under which leaves share a bucket, and the most that a bucket holds."""

_IN_PLACE_BUCKET_BYTES = 4 << 20, 32 << 20
"""The same for a call with `out=`, which makes more calls to the backend, so as to stage little."""


def move(handshake: Handshake, plan: Move) -> Rounds:
    if not plan.result.tensors:
        return []
    if plan.route.split or plan.route.target is not None:
        return (yield from _all_to_all(handshake, plan))
    if plan.route.join:
        return (yield from _all_gather(handshake, plan))
    source, results = plan.senders[0], allocate(plan.result.tensors, handshake.call.out)
    if plan.rank == source:
        copy_all(results, list(handshake.call.tensors))
    leaves = (("", flat, flat) for flat in map(as_bytes, results))
    yield from overlapped(_broadcast(handshake, bucket, source) for bucket in _buckets(handshake, leaves))
    return results


def reduce_whole(handshake: Handshake, target: int | None) -> Rounds:
    nodes = arithmetic.result_structure(handshake.structure(handshake.channel.rank)).tensors
    results = allocate(nodes, handshake.call.out)
    leaves = zip((node.op for node in nodes), handshake.call.tensors, results, strict=True)
    yield from overlapped(_reduce(handshake, bucket, target) for bucket in _buckets(handshake, leaves))
    return results


def reduce_pieces(handshake: Handshake, cuts: Callable[[int], Sequence[Index]], even: bool) -> Rounds:
    channel, tensors = handshake.channel, handshake.call.tensors
    structure, local_cuts = handshake.structure(channel.rank), cuts(channel.rank)
    if not even or not all(arithmetic.backend_can(node.dtype, node.op) for node in structure.tensors):
        whole = zip((yield from reduce_whole(handshake, None)), local_cuts, strict=True)
        return [tensor[cut].clone(memory_format=torch.contiguous_format) for tensor, cut in whole]
    results = []
    alike: dict[object, Bucket] = {}
    for node, tensor, first, second in zip(structure.tensors, tensors, cuts(0), cuts(1), strict=True):
        result = tensor.new_empty(tensor[first].shape, dtype=arithmetic.result_dtype(node.dtype, node.op))
        results.append(result)
        if result.numel():
            dim = next(dim for dim, index in enumerate(first) if index != second[dim])
            bucket = alike.setdefault((node.dtype, node.op), Bucket(node.op, [], []))
            bucket.sources.append(packing.by_rank(tensor, result.shape, dim, channel.size))
            bucket.targets.append(result.view(-1))
    yield from overlapped(_reduce_scatter(handshake, bucket) for bucket in alike.values())
    return results


def _buckets(handshake: Handshake, leaves: Iterable[tuple[str, torch.Tensor, torch.Tensor]]) -> Iterator[Bucket]:
    # The ranks of an unchecked call do not hear whether another has passed out=.
    return buckets(leaves, *(_IN_PLACE_BUCKET_BYTES if handshake.in_place or not handshake.check else _BUCKET_BYTES))


def _broadcast(handshake: Handshake, bucket: Bucket, source: int) -> Rounds:
    channel, buffer = handshake.channel, bucket.staging(torch.uint8, handshake.device)
    if channel.rank == source:
        bucket.pack(buffer)
    work = dist.broadcast(buffer, group=channel.group, async_op=True, group_src=source)
    yield from _awaited(work)
    if channel.rank != source:
        bucket.unpack(buffer)


def _all_gather(handshake: Handshake, plan: Move) -> Rounds:
    sizes = packing.incoming_bytes(plan)
    if not any(sizes):
        return plan.allocate()
    gathering = Gathering(handshake.channel, handshake.device, sizes)
    plan.pieces[plan.rank].bundle.write(handshake.call.tensors, gathering.local)
    yield from _awaited(gathering.start())
    return packing.unpack(plan, gathering.buffer, gathering.starts)


def _all_to_all(handshake: Handshake, plan: Move) -> Rounds:
    """Serves scatters and gathers to one rank too, in which most pairs of ranks exchange nothing."""
    outgoing, sent = packing.pack(handshake, plan)
    sizes = packing.incoming_bytes(plan) if plan.rank in plan.receivers else [0] * len(plan.senders)
    incoming = torch.empty(sum(sizes), dtype=torch.uint8, device=handshake.device)
    received, sent = _spread(sizes, plan.senders, plan.size), _spread(sent, plan.receivers, plan.size)
    yield from _awaited(handshake.channel.all_to_all(incoming, outgoing, received, sent))
    del outgoing
    return packing.unpack(plan, incoming, [0, *itertools.accumulate(sizes)]) if plan.rank in plan.receivers else []


def _spread(sizes: list[int], ranks: Sequence[int], size: int) -> list[int]:
    """Takes the sizes of consecutive ranks, and gives every other rank of the group a size of 0."""
    return [0] * ranks[0] + sizes + [0] * (size - 1 - ranks[-1])


def _reduce(handshake: Handshake, bucket: Bucket, target: int | None) -> Rounds:
    channel, dtype, op = handshake.channel, bucket.sources[0].dtype, bucket.op
    total = bucket.pack(bucket.staging(arithmetic.backend_dtype(dtype, op), handshake.device))
    terms = arithmetic.to_terms(total, dtype, op, handshake.weights[channel.rank])
    if not arithmetic.backend_can(dtype, op):
        factors = total.new_empty(channel.size, len(total))
        yield from _awaited(channel.all_gather(torch.view_as_real(factors).view(-1), terms))
        arithmetic.fold(factors.unbind(), op, handshake.weights, total)
    elif target is None:
        yield from _awaited(channel.all_reduce(terms, arithmetic.BACKEND_OPS[op]))
    else:
        rule = arithmetic.BACKEND_OPS[op]
        yield from _awaited(dist.reduce(terms, op=rule, group=channel.group, async_op=True, group_dst=target))
    if target in (None, channel.rank):
        arithmetic.from_terms(total, dtype, op, math.fsum(handshake.weights))
        bucket.unpack(total)


def _reduce_scatter(handshake: Handshake, bucket: Bucket) -> Rounds:
    """Combines a bucket whose sources have the shape `[ranks, *piece]`."""
    channel, dtype, op = handshake.channel, bucket.sources[0].dtype, bucket.op
    total = bucket.staging(arithmetic.backend_dtype(dtype, op), handshake.device)
    rows = total.new_empty(channel.size, len(total))
    for columns, source in zip(bucket.parts(rows), bucket.sources, strict=True):
        columns.view(source.shape).copy_(source.to(rows.device))
    terms = arithmetic.to_terms(rows.view(-1), dtype, op, handshake.weights[channel.rank])
    yield from _awaited(channel.reduce_scatter(total.view(terms.dtype), terms, arithmetic.BACKEND_OPS[op]))
    arithmetic.from_terms(total, dtype, op, math.fsum(handshake.weights))
    bucket.unpack(total)


def _awaited(work: "dist.Work | None") -> Rounds:
    assert work is not None, "torch gives None only to a blocking call, or to a rank outside the group"
    yield [work]
    work.wait()
