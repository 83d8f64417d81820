"""All-reduce, reduce and reduce-scatter."""

import functools
import math
from typing import Any, SupportsFloat

import torch

from batchwire.collectives import geometry, gradients, reducing, tree, values
from batchwire.collectives.agreement import signature_of
from batchwire.collectives.arithmetic import OpLike, require_no_plain_sums, with_ops
from batchwire.collectives.channel import Channel
from batchwire.collectives.geometry import Axis, Mode
from batchwire.collectives.groups import GroupLike
from batchwire.collectives.handle import run
from batchwire.collectives.layout import CACHE_SIZE, Layout
from batchwire.collectives.meeting import Call, Meeting, Steps


def td_all_reduce(
    td: Any,
    op: OpLike = "mean",
    *,
    weight: SupportsFloat | None = None,
    sync_grads: bool = False,
    group: GroupLike = None,
    async_op: bool = False,
    check: bool = True,
) -> Any:
    """Combine the ranks' TensorDicts element by element. Every rank gets the same bits.

    Args:
        td: A TensorDict, tensorclass or tensor, or a list, tuple, dict or dataclass of them.
        op: `"mean"`, `"sum"`, `"prod"`, `"min"`, `"max"`, a `ReduceOp`, or `{key: op}` covering every
            tensor. A nested TensorDict's key covers its leaves.
        weight: This rank's weight in each mean, such as its number of samples. A rank of weight 0 is ignored.
        sync_grads, group, async_op, check: As for `td_all_gather`.

    Returns:
        A new TensorDict of the same batch size. For integers and bools, a mean is float64 and a sum or
        product int64. Other results keep their dtype.

    Example:
        >>> from tensordict import TensorDict
        >>> td = TensorDict({"loss": torch.tensor(0.5), "hit": torch.tensor(True)})
        >>> td_all_reduce(td, {"loss": "mean", "hit": "sum"}, weight=32).to_dict()
        {'loss': tensor(0.5000), 'hit': tensor(1)}
    """

    def prepare(channel: Channel) -> Call:
        return _call("td_all_reduce", td, op, weight, channel, grads=sync_grads and torch.is_grad_enabled())

    return run("td_all_reduce", prepare, Channel.of(group), async_op, check)


def td_reduce(
    td: Any,
    dst: int = 0,
    op: OpLike = "mean",
    *,
    weight: SupportsFloat | None = None,
    group: GroupLike = None,
    async_op: bool = False,
    check: bool = True,
) -> Any:
    """Combine the ranks' TensorDicts element by element, for one rank.

    Args:
        td, op, weight, group, async_op, check: As for `td_all_reduce`.
        dst: The global rank that receives.

    Returns:
        On `dst`, what `td_all_reduce` returns. `None` on the other ranks.

    Example:
        >>> from tensordict import TensorDict
        >>> td_reduce(TensorDict({"seen": torch.tensor(3)}), dst=0, op="sum")["seen"]
        tensor(3)
    """

    def prepare(channel: Channel) -> Call:
        return _call("td_reduce", td, op, weight, channel, target=channel.root("dst", dst))

    return run("td_reduce", prepare, Channel.of(group), async_op, check)


def td_reduce_scatter(
    td: Any,
    op: OpLike = "mean",
    *,
    mode: Mode = "stack",
    dim: int = 0,
    weight: SupportsFloat | None = None,
    group: GroupLike = None,
    async_op: bool = False,
    check: bool = True,
) -> Any:
    """Combine the ranks' TensorDicts element by element, and give each rank its piece.

    Args:
        td, op, weight, group, async_op, check: As for `td_all_reduce`.
        mode, dim: How to split the result, as for `td_scatter`.

    Returns:
        A new TensorDict. At W ranks and `dim=0`, `[W, *B]` becomes `[*B]`, or `[N, ...]` `[N / W, ...]`.

    Example:
        >>> from tensordict import TensorDict
        >>> td_reduce_scatter(TensorDict({"a": torch.rand(1, 10)}, [1, 10]), "sum").batch_size
        torch.Size([10])
    """

    def prepare(channel: Channel) -> Call:
        return _call("td_reduce_scatter", td, op, weight, channel, split=Axis.parse(mode, dim))

    return run("td_reduce_scatter", prepare, Channel.of(group), async_op, check)


def _call(
    operation: str,
    td: Any,
    op: OpLike,
    weight: SupportsFloat | None,
    channel: Channel,
    *,
    target: int | None = None,
    split: Axis | None = None,
    grads: bool = False,
) -> Call:
    layout, tensors, leaves = tree.flatten(td, track_grads=grads)
    layout = with_ops(layout, op)
    require_no_plain_sums(layout, leaves)
    call = _planned(operation, layout, weight is not None, channel.ranks, channel.rank, target, split, grads)
    return call.carrying(tensors, values.dump(layout, leaves), 1.0 if weight is None else _weight(weight, layout))


@functools.lru_cache(CACHE_SIZE)
def _planned(
    operation: str,
    layout: Layout,
    weighted: bool,
    ranks: tuple[int, ...],
    rank: int,
    target: int | None,
    split: Axis | None,
    grads: bool,
) -> Call:
    arguments = [("weight", "given" if weighted else "absent"), ("sync_grads", "on" if grads else "off")]
    if target is not None:
        arguments.append(("dst", str(ranks[target])))
    if split:
        geometry.split(layout, split, len(ranks), rank)  # a bad dim is this rank's own error
        arguments += [("mode", f'"{split.mode}"'), ("dim", str(split.dim))]
    signature = signature_of(operation, tuple(arguments), layout)
    return Call(signature, functools.partial(_steps, target, split), needs_metadata=weighted, differentiable=grads)


def _weight(weight: SupportsFloat, layout: Layout) -> float:
    if not isinstance(weight, SupportsFloat) or not 0 <= (number := float(weight)) < math.inf:
        raise ValueError(f"weight must be a finite number that is not negative, not {weight!r}")
    if layout.tensors and all(node.op != "mean" for node in layout.tensors):
        raise ValueError('weight applies to op "mean", which no key has; leave weight out')
    return number


def _steps(target: int | None, split: Axis | None, meeting: Meeting) -> Steps:
    rank, size = meeting.channel.rank, meeting.channel.size
    layout = meeting.layout(rank)
    if split:
        pieces = [geometry.split(layout, split, size, peer) for peer in range(size)]
        cuts = [[piece.cuts[path] for path in layout.tensor_paths] for piece in pieces]
        tensors = yield from reducing.reduce_pieces(meeting, cuts)
    else:
        tensors = yield from reducing.reduce_whole(meeting, target)
    arrays = []
    if layout.values:
        by_leaf = zip(layout.values, *map(meeting.values, range(size)), strict=True)
        arrays = [meeting.common_value(node, by_rank) for node, *by_rank in by_leaf]
    if target not in (None, rank):
        return None
    if split:
        layout, own = pieces[rank]
        arrays = [a[own[node.path]] if a.ndim else a for node, a in zip(layout.values, arrays, strict=True)]
    if meeting.call.differentiable:
        tensors = gradients.of_reduction(meeting, tensors)
    return tree.build(layout, tensors, map(values.leaf, layout.values, arrays))
