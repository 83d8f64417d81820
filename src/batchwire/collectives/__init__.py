"""Collectives that take a TensorDict and return one. Start at `api`.

A call's input is flattened (`tree`). The ranks exchange one message each (`handshake`) and check that their calls agree
(`agreement`). Then the tensors travel in one of the ways in `delivery`, and the result is built from them.
"""

from batchwire.collectives.api import (
    td_all_gather,
    td_all_reduce,
    td_all_to_all,
    td_broadcast,
    td_gather,
    td_reduce,
    td_reduce_scatter,
    td_scatter,
)
from batchwire.collectives.balancing import micro_batches, td_balance
from batchwire.collectives.handle import Handle
from batchwire.collectives.sending import td_recv, td_send

__all__ = [
    "Handle",
    "micro_batches",
    "td_all_gather",
    "td_all_reduce",
    "td_all_to_all",
    "td_balance",
    "td_broadcast",
    "td_gather",
    "td_recv",
    "td_reduce",
    "td_reduce_scatter",
    "td_scatter",
    "td_send",
]
