"""`td_balance` and `micro_batches`, which even out the work on rows of unequal length.

Each gathers a few numbers first. Arguments are checked while that call is prepared, so every rank hears of an error.
"""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from batchwire.arguments import Checks
from batchwire.batch import CPU
from batchwire.collectives import movement, partition, shapes, tree
from batchwire.collectives.agreement import Arguments
from batchwire.collectives.channel import Channel
from batchwire.collectives.groups import GroupLike
from batchwire.collectives.handle import run, uncompiled
from batchwire.collectives.handshake import Call
from batchwire.collectives.padding import Padding, PadSide, PadValue
from batchwire.collectives.routes import Route
from batchwire.collectives.rows import Rows
from batchwire.collectives.shapes import Axis

_ROWS = Axis("cat", 0)


@uncompiled
def td_balance(
    td: Any,
    cost: Any,
    *,
    equal_counts: bool = False,
    keep_together: Any = None,
    pad_value: PadValue = None,
    pad_side: PadSide = "right",
    group: GroupLike = None,
) -> tuple[Any, Callable[..., Any]]:
    """Move rows between ranks, so that the heaviest rank is within one row's cost of the mean.

    The ranks gather the costs alone, and each row travels once, to the rank that gets it.

    Args:
        td: Anything that `td_all_gather` takes, with rows along dim 0. Ranks may have any number, or none.
        cost: A number for each row, such as its tokens, which is finite and not negative.
        equal_counts: Also give each rank as many rows as the others, or one more where they do not divide.
        keep_together: An integer or a string for each row. Rows that have the same one, on whichever ranks, go to one
            rank and count as one row in the promises above. With `equal_counts`, these sets must be of one size.
        pad_value, pad_side, group: As for `td_all_gather`.

    Returns:
        This rank's new rows, and a function `restore(result, *, pad_value=None, pad_side="right")`. That is a
        collective too: it takes anything that has a row for each new row, and gives each rank those of its original
        rows, in their order.

    Example:
        >>> from tensordict import TensorDict
        >>> td = TensorDict({"length": torch.tensor([5, 90, 7])}, [3])
        >>> balanced, restore = td_balance(td, td["length"])
        >>> restore(balanced["length"] * 2)
        tensor([ 10, 180,  14])
    """

    def prepare(channel: Channel) -> Call:
        rows = _rows_of(td)
        table = {"cost": torch.from_numpy(rows.numbers("cost", cost, whole=False))}
        if keep_together is not None:
            table["id"] = torch.from_numpy(_hashed(keep_together, rows.count))
        together = "absent" if keep_together is None else "given"
        arguments = (("equal_counts", str(bool(equal_counts))), ("keep_together", together))
        route = Route(join=_ROWS, return_counts=True, arguments=arguments)
        return movement.prepare("td_balance", table, route, channel)

    channel = Channel.of(group)
    table, counts = run("td_balance", prepare, channel, False, True)
    ranks, origins = np.array(channel.ranks), np.repeat(np.arange(channel.size), counts)
    holders = _holders(table, channel.size, equal_counts)
    outward, homeward = holders[origins == channel.rank], origins[holders == channel.rank]
    balanced = _exchange("td_balance", td, ranks[outward], pad_value, pad_side, channel.group, ())
    # Rows come home in the order of the ranks that held them.
    order, offsets = outward.argsort(kind="stable").argsort(), tree.offsets_in(td)
    arguments = (("the call of td_balance", f"number {channel.serial}"),)

    @uncompiled
    def restore(result: Any, *, pad_value: PadValue = None, pad_side: PadSide = "right") -> Any:
        returned = _exchange("restore", result, ranks[homeward], pad_value, pad_side, channel.group, arguments)
        return _rows_of(returned).take(order, offsets)

    return balanced, restore


@uncompiled
def micro_batches(
    td: Any, lengths: Any, max_tokens: int, *, packed: bool = False, group: GroupLike = None
) -> list[tuple[Any, torch.Tensor]]:
    """Cut this rank's rows into parts that are each within a budget of tokens, and as many on every rank.

    This is a collective, in which the ranks agree on that number. No row leaves its rank.

    Args:
        td: Anything that `td_all_gather` takes, with rows along dim 0.
        lengths: The number of tokens in each row.
        max_tokens: This rank's budget, which need not be the others'. A row that is over it by itself is an error.
        packed: Count a part's tokens as the sum of its lengths. By default they are its rows times its longest length.
        group: As for `td_all_gather`.

    Returns:
        A list of `(part, rows)`, where `part` is `td[rows]` and `rows` is an int64 tensor on the CPU. Each row is in
        one part, and the parts with most tokens come first. A rank with fewer rows than parts ends with empty ones.

    Example:
        >>> from tensordict import TensorDict
        >>> td = TensorDict({"length": torch.tensor([3, 8, 4, 1])}, [4])
        >>> [rows.tolist() for part, rows in micro_batches(td, td["length"], max_tokens=8, packed=True)]
        [[0, 2, 3], [1]]
    """
    rows: Rows
    sizes: np.ndarray
    parts: list[np.ndarray]

    def prepare(channel: Channel) -> Call:
        nonlocal rows, sizes, parts
        rows, budget = _rows_of(td), Checks().integer("max_tokens", max_tokens, 1)
        sizes = rows.numbers("lengths", lengths, whole=True)
        if sizes.max(initial=0) > budget:
            raise ValueError(
                f"row {sizes.argmax()} has {sizes.max()} tokens, which is over max_tokens={budget}; "
                "raise max_tokens, or shorten the row"
            )
        parts = (partition.packed_parts if packed else partition.padded_parts)(sizes, budget)
        return movement.prepare("micro_batches", torch.tensor([len(parts)], device=CPU), Route(join=_ROWS), channel)

    count = int(run("micro_batches", prepare, Channel.of(group), False, True).max())
    return [(rows.take(part), torch.from_numpy(part)) for part in partition.divided(parts, sizes, count)]


def _rows_of(td: Any) -> Rows:
    return Rows(tree.flatten(td, jagged=True), _ROWS)


def _hashed(ids: Any, count: int) -> np.ndarray:
    """Gives equal ids the same int64 on every rank. Ids that collide are merely kept together as well."""
    items = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(items, list | tuple) or len(items) != count or not all(isinstance(i, int | str) for i in items):
        raise ValueError(
            f"keep_together must be a tensor or a list, with an integer or a string for each of {count} rows"
        )
    digests = (hashlib.blake2b(json.dumps(item).encode(), digest_size=8).digest() for item in items)
    return np.frombuffer(bytearray().join(digests), np.int64)


def _holders(table: dict[str, torch.Tensor], size: int, equal_counts: bool) -> np.ndarray:
    """Returns the rank that gets each row of all the ranks. Every rank finds the same, or raises the same."""
    costs = table["cost"].numpy()
    if "id" not in table:
        return partition.among_ranks(costs, size, equal_counts)
    _, sets, sizes = np.unique(table["id"].numpy(), return_inverse=True, return_counts=True)
    if equal_counts and len(set(sizes)) > 1:
        raise ValueError(
            f"td_balance: equal_counts needs as many rows for each id of keep_together, but they have from "
            f"{sizes.min()} to {sizes.max()}; leave one of the two out"
        )
    return partition.among_ranks(np.bincount(sets, costs), size, equal_counts)[sets]


def _exchange(
    operation: str,
    td: Any,
    dst: np.ndarray,
    pad_value: PadValue,
    pad_side: PadSide,
    group: "dist.ProcessGroup | None",
    arguments: Arguments,
) -> Any:
    """Sends each row to the global rank in `dst`, and returns the rows that this rank gets."""

    def prepare(channel: Channel) -> Call:
        count = shapes.length(tree.flatten(td, jagged=True).structure, _ROWS)
        if count != len(dst):
            raise ValueError(
                f"the result has {count} rows, but td_balance gave this rank {len(dst)}; pass one for each"
            )
        route = Route(split=_ROWS, join=_ROWS, padding=Padding.parse(pad_value, pad_side), arguments=arguments)
        return movement.prepare(operation, td, route, channel, dst=dst)

    return run(operation, prepare, Channel(group), False, True)
