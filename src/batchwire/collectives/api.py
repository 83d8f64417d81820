"""The public collectives.

Each one hands `run` a function that prepares this rank's call. An invalid argument raises inside that function, so
that `run` can tell the other ranks of it.
"""

from typing import Any, SupportsFloat

import torch

from batchwire.collectives import movement, reduction
from batchwire.collectives.arithmetic import OpLike
from batchwire.collectives.channel import Channel
from batchwire.collectives.groups import GroupLike
from batchwire.collectives.handle import run, uncompiled
from batchwire.collectives.handshake import Call
from batchwire.collectives.padding import Padding, PadSide, PadValue
from batchwire.collectives.routes import Route
from batchwire.collectives.shapes import Axis, Mode


@uncompiled
def td_all_gather(
    td: Any,
    *,
    mode: Mode = "stack",
    dim: int = 0,
    pad_value: PadValue = None,
    pad_side: PadSide = "right",
    return_counts: bool = False,
    sync_grads: bool = False,
    group: GroupLike = None,
    async_op: bool = False,
    check: bool = True,
) -> Any:
    """Give every rank the TensorDicts of all ranks, in rank order.

    Args:
        td: A TensorDict, tensorclass or tensor, or a list, tuple, dict or dataclass of them.
        mode: `"stack"` adds a dimension for the ranks. `"cat"` joins along an existing one, on which the
            ranks may have different or zero lengths. Jagged leaves need `"cat"` and `dim=0`.
        dim: The batch dimension to add or to join along.
        pad_value: Fills out leaves whose sizes after the batch dimensions differ between ranks. It is a number, or
            `{key: number}`, in which a nested TensorDict's key covers its leaves.
        pad_side: Where the padding goes: `"right"`, `"left"`, or `{key: side}`, with the right for any other key.
        return_counts: With `"cat"`, return `(result, counts)`, where `counts` lists each rank's length.
        sync_grads: Keep the result in the graph. Backward sums over ranks, so every rank must run it.
        group: A process group, 1-D `DeviceMesh` or Fabric. By default all ranks, or this process alone.
        async_op: Return a handle whose `wait()` gives the result. Leave the input's data alone until then.
        check: `False` skips the comparison of the ranks' calls, which must then have the same schema and sizes.

    Returns:
        A new TensorDict. At W ranks and `dim=0`, batch size `[*B]` becomes `[W, *B]`, or `[sum of B0, ...]`.

    Example:
        >>> from tensordict import TensorDict
        >>> td = TensorDict({"a": torch.rand(10, 3)}, [10])
        >>> td_all_gather(td).batch_size
        torch.Size([1, 10])
        >>> td_all_gather(td, mode="cat", return_counts=True)[1]
        [10]
    """

    def prepare(channel: Channel) -> Call:
        route = Route(
            join=Axis.parse(mode, dim), padding=Padding.parse(pad_value, pad_side), return_counts=return_counts
        )
        return movement.prepare("td_all_gather", td, route, channel, sync_grads and torch.is_grad_enabled())

    return run("td_all_gather", prepare, Channel.of(group), async_op, check)


@uncompiled
def td_gather(
    td: Any,
    dst: int = 0,
    *,
    mode: Mode = "stack",
    dim: int = 0,
    pad_value: PadValue = None,
    pad_side: PadSide = "right",
    return_counts: bool = False,
    group: GroupLike = None,
    async_op: bool = False,
    check: bool = True,
) -> Any:
    """Give one rank the TensorDicts of all ranks.

    Args:
        td, mode, dim, pad_value, pad_side, return_counts, group, async_op, check: As for `td_all_gather`.
        dst: The global rank that receives.

    Returns:
        On `dst`, what `td_all_gather` returns. `None` on the other ranks.

    Example:
        >>> from tensordict import TensorDict
        >>> td_gather(TensorDict({"name": ["a", "b"]}, [2]), dst=0).get("name").tolist()
        [['a', 'b']]
    """

    def prepare(channel: Channel) -> Call:
        target, join = channel.root("dst", dst), Axis.parse(mode, dim)
        route = Route(target=target, join=join, padding=Padding.parse(pad_value, pad_side), return_counts=return_counts)
        return movement.prepare("td_gather", td, route, channel)

    return run("td_gather", prepare, Channel.of(group), async_op, check)


@uncompiled
def td_broadcast(
    td: Any, src: int = 0, *, out: Any = None, group: GroupLike = None, async_op: bool = False, check: bool = True
) -> Any:
    """Give every rank a copy of one rank's TensorDict.

    Args:
        td: On `src`, anything that `td_all_gather` takes. Elsewhere `None`, or a template of the same
            schema, which sets the result's devices and key order and is not written to.
        src: The global rank that sends.
        out: Is overwritten with the result, and returned. It has the result's keys, dtypes and shapes, and may be `td`.
        group, async_op, check: As for `td_all_gather`.

    Returns:
        `out`, or else a new TensorDict with the batch size of the source's.

    Example:
        >>> from tensordict import TensorDict
        >>> td_broadcast(TensorDict({"step": torch.tensor(7)}), src=0)["step"]
        tensor(7)
        >>> params = TensorDict.from_module(torch.nn.Linear(2, 2))
        >>> td_broadcast(params, src=0, out=params) is params
        True
    """

    def prepare(channel: Channel) -> Call:
        return movement.prepare("td_broadcast", td, Route(source=channel.root("src", src)), channel, out=out)

    return run("td_broadcast", prepare, Channel.of(group), async_op, check)


@uncompiled
def td_scatter(
    td: Any,
    src: int = 0,
    *,
    mode: Mode = "stack",
    dim: int = 0,
    group: GroupLike = None,
    async_op: bool = False,
    check: bool = True,
) -> Any:
    """Give each rank its piece of one rank's TensorDict.

    Args:
        td, src: As for `td_broadcast`. A template matches the source's whole input.
        mode: `"stack"` takes one entry per rank and removes the dimension. `"cat"` shares out any number
            of entries, as `torch.tensor_split` does.
        dim: The batch dimension to split.
        group, async_op, check: As for `td_all_gather`.

    Returns:
        A new TensorDict. At W ranks and `dim=0`, `[W, *B]` becomes `[*B]`, or `[N, ...]` `[N / W, ...]`.

    Example:
        >>> from tensordict import TensorDict
        >>> td_scatter(TensorDict({"a": torch.rand(1, 10)}, [1, 10]), src=0).batch_size
        torch.Size([10])
    """

    def prepare(channel: Channel) -> Call:
        route = Route(source=channel.root("src", src), split=Axis.parse(mode, dim))
        return movement.prepare("td_scatter", td, route, channel)

    return run("td_scatter", prepare, Channel.of(group), async_op, check)


@uncompiled
def td_all_to_all(
    td: Any,
    *,
    mode: Mode = "stack",
    dim: int = 0,
    dst: Any = None,
    pad_value: PadValue = None,
    pad_side: PadSide = "right",
    return_counts: bool = False,
    group: GroupLike = None,
    async_op: bool = False,
    check: bool = True,
) -> Any:
    """Split each rank's TensorDict, and give rank r the rth piece of each, in rank order.

    Args:
        td, pad_value, pad_side, group, async_op, check: As for `td_all_gather`.
        mode, dim: How to split, as for `td_scatter`, and to join again, as for `td_all_gather`.
        dst: With `"cat"`, the global rank that gets each entry along `dim`, as a tensor or a list. Entries that go
            from one rank to another keep their order.
        return_counts: With `"cat"`, return `(result, counts)`, where `counts` lists how many came from each rank.

    Returns:
        A new TensorDict. At W ranks and `dim=0`, `[W, *B]` stays so, and `"cat"` joins the pieces' lengths.

    Example:
        >>> from tensordict import TensorDict
        >>> td_all_to_all(TensorDict({"a": torch.rand(1, 10)}, [1, 10])).batch_size
        torch.Size([1, 10])
        >>> td_all_to_all(torch.tensor([7, 8]), mode="cat", dst=[0, 0], return_counts=True)
        (tensor([7, 8]), [2])
    """

    def prepare(channel: Channel) -> Call:
        axis, padding = Axis.parse(mode, dim), Padding.parse(pad_value, pad_side)
        if dst is not None and mode != "cat":
            raise ValueError('dst needs mode="cat", since ranks may get any number of rows')
        arguments = (("dst", "absent" if dst is None else "given"),)
        route = Route(split=axis, join=axis, padding=padding, return_counts=return_counts, arguments=arguments)
        return movement.prepare("td_all_to_all", td, route, channel, dst=dst)

    return run("td_all_to_all", prepare, Channel.of(group), async_op, check)


@uncompiled
def td_all_reduce(
    td: Any,
    op: OpLike = "mean",
    *,
    weight: SupportsFloat | None = None,
    out: Any = None,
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
        out: As for `td_broadcast`. It cannot be combined with `sync_grads`.
        sync_grads, group, async_op, check: As for `td_all_gather`.

    Returns:
        `out`, or else a new TensorDict of the same batch size. For integers and bools, a mean is float64 and a
        sum or product int64. Other results keep their dtype.

    Example:
        >>> from tensordict import TensorDict
        >>> td = TensorDict({"loss": torch.tensor(0.5), "hit": torch.tensor(True)})
        >>> td_all_reduce(td, {"loss": "mean", "hit": "sum"}, weight=32).to_dict()
        {'loss': tensor(0.5000), 'hit': tensor(1)}
    """

    def prepare(channel: Channel) -> Call:
        differentiable = sync_grads and torch.is_grad_enabled()
        if differentiable and out is not None:
            raise ValueError("out is written outside the graph, so it cannot go with sync_grads; leave one of them out")
        return reduction.prepare("td_all_reduce", td, op, weight, channel, differentiable=differentiable, out=out)

    return run("td_all_reduce", prepare, Channel.of(group), async_op, check)


@uncompiled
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
        return reduction.prepare("td_reduce", td, op, weight, channel, target=channel.root("dst", dst))

    return run("td_reduce", prepare, Channel.of(group), async_op, check)


@uncompiled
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
        return reduction.prepare("td_reduce_scatter", td, op, weight, channel, split=Axis.parse(mode, dim))

    return run("td_reduce_scatter", prepare, Channel.of(group), async_op, check)
