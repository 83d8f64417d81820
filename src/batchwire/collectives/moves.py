"""Gather, broadcast, scatter and all-to-all."""

import functools
import numbers
from typing import Any

import torch

from batchwire.collectives import geometry, tree, values
from batchwire.collectives.agreement import Slack, signature_of
from batchwire.collectives.channel import Channel
from batchwire.collectives.geometry import Axis, Mode
from batchwire.collectives.groups import GroupLike
from batchwire.collectives.handle import run
from batchwire.collectives.layout import CACHE_SIZE, Layout
from batchwire.collectives.meeting import Call
from batchwire.collectives.moving import Route, move

_TEMPLATE = Slack(advice="A receiver passes None, or a template that matches the source's input.")


def td_all_gather(
    td: Any,
    *,
    mode: Mode = "stack",
    dim: int = 0,
    pad_value: float | None = None,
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
            ranks may have different or zero lengths.
        dim: The batch dimension to add or to join along.
        pad_value: Fills out leaves whose sizes after the batch dimensions differ between ranks.
        return_counts: With `"cat"`, return `(result, counts)`, where `counts` lists each rank's length.
        sync_grads: Keep the result in the graph. Backward sums over ranks, so every rank must run it.
        group: A process group, 1-D `DeviceMesh` or Fabric. By default all ranks, or this process alone.
        async_op: Return a handle whose `wait()` gives the result. Leave the input's data alone until then.
        check: `False` is your word that every rank makes the same call with the same schema and sizes.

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
        route = Route(join=Axis.parse(mode, dim), pad_value=pad_value, return_counts=return_counts)
        return _call("td_all_gather", td, route, channel, sync_grads and torch.is_grad_enabled())

    return run("td_all_gather", prepare, Channel.of(group), async_op, check)


def td_gather(
    td: Any,
    dst: int = 0,
    *,
    mode: Mode = "stack",
    dim: int = 0,
    pad_value: float | None = None,
    return_counts: bool = False,
    group: GroupLike = None,
    async_op: bool = False,
    check: bool = True,
) -> Any:
    """Give one rank the TensorDicts of all ranks.

    Args:
        td, mode, dim, pad_value, return_counts, group, async_op, check: As for `td_all_gather`.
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
        route = Route(target=target, join=join, pad_value=pad_value, return_counts=return_counts)
        return _call("td_gather", td, route, channel)

    return run("td_gather", prepare, Channel.of(group), async_op, check)


def td_broadcast(td: Any, src: int = 0, *, group: GroupLike = None, async_op: bool = False, check: bool = True) -> Any:
    """Give every rank a copy of one rank's TensorDict.

    Args:
        td: On `src`, anything that `td_all_gather` takes. Elsewhere `None`, or a template of the same
            schema, which sets the result's devices and key order and is not written to.
        src: The global rank that sends.
        group, async_op, check: As for `td_all_gather`.

    Returns:
        A new TensorDict with the batch size of the source's.

    Example:
        >>> from tensordict import TensorDict
        >>> td_broadcast(TensorDict({"step": torch.tensor(7)}), src=0)["step"]
        tensor(7)
    """

    def prepare(channel: Channel) -> Call:
        return _call("td_broadcast", td, Route(source=channel.root("src", src)), channel)

    return run("td_broadcast", prepare, Channel.of(group), async_op, check)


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
        return _call("td_scatter", td, route, channel)

    return run("td_scatter", prepare, Channel.of(group), async_op, check)


def td_all_to_all(
    td: Any,
    *,
    mode: Mode = "stack",
    dim: int = 0,
    group: GroupLike = None,
    async_op: bool = False,
    check: bool = True,
) -> Any:
    """Split each rank's TensorDict, and give rank r the rth piece of each, in rank order.

    Args:
        td, group, async_op, check: As for `td_all_gather`.
        mode, dim: How to split, as for `td_scatter`, and to join again, as for `td_all_gather`.

    Returns:
        A new TensorDict. At W ranks and `dim=0`, `[W, *B]` stays so, and `"cat"` joins the pieces' lengths.

    Example:
        >>> from tensordict import TensorDict
        >>> td_all_to_all(TensorDict({"a": torch.rand(1, 10)}, [1, 10])).batch_size
        torch.Size([1, 10])
    """

    def prepare(channel: Channel) -> Call:
        axis = Axis.parse(mode, dim)
        return _call("td_all_to_all", td, Route(split=axis, join=axis), channel)

    return run("td_all_to_all", prepare, Channel.of(group), async_op, check)


def _call(operation: str, td: Any, route: Route, channel: Channel, differentiable: bool = False) -> Call:
    sends = route.source in (None, channel.rank)
    if route.pad_value is not None and (
        isinstance(route.pad_value, bool) or not isinstance(route.pad_value, numbers.Real)
    ):
        raise TypeError(f"pad_value is the number to pad with, such as 0, not {route.pad_value!r}")
    if td is None and route.source is not None:
        if sends:
            raise TypeError(f"rank {channel.ranks[channel.rank]} is src, so it must pass data, not None")
        return _planned(operation, None, route, channel.ranks, channel.rank, differentiable)
    layout, tensors, leaves = tree.flatten(td, track_grads=differentiable)
    call = _planned(operation, layout, route, channel.ranks, channel.rank, differentiable)
    return call.carrying(tensors, values.dump(layout, leaves)) if sends else call


@functools.lru_cache(CACHE_SIZE)
def _planned(
    operation: str, layout: Layout | None, route: Route, ranks: tuple[int, ...], rank: int, differentiable: bool
) -> Call:
    """The call without its data. Planning now makes a bad dim this rank's own error, which the others hear of."""
    signature = signature_of(operation, _arguments(route, ranks, differentiable), layout)
    call = Call(signature, functools.partial(move, route), differentiable=differentiable)
    if layout and route.split:
        geometry.split(layout, route.split, len(ranks), rank)
    elif layout and route.join:
        geometry.join((layout,), route.join, 0)
    if layout is None or route.join is None:
        return call._replace(slack=_TEMPLATE, announces=True)
    if route.return_counts:
        if route.join.mode != "cat":
            raise ValueError('return_counts needs mode="cat"; stacked ranks all have one length')
        geometry.length(layout, route.join)
    slack = Slack(route.join, pad=route.pad_value is not None)
    return call._replace(slack=slack, needs_metadata=route.join.mode == "cat" or slack.pad)


def _arguments(route: Route, ranks: tuple[int, ...], differentiable: bool) -> tuple[tuple[str, str], ...]:
    """The arguments that must be the same on every rank, as a message shows them."""
    arguments = [
        ("pad_value", "None" if route.pad_value is None else f"{float(route.pad_value):.17g}"),
        ("sync_grads", "on" if differentiable else "off"),
    ]
    if axis := route.split or route.join:
        arguments += [("mode", f'"{axis.mode}"'), ("dim", str(axis.dim))]
    for name, root in (("src", route.source), ("dst", route.target)):
        if root is not None:
            arguments.append((name, str(ranks[root])))
    return tuple(arguments)
