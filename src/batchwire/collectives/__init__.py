"""Collectives that take a TensorDict and return one.

A call is flattened (`tree`), the ranks meet in one fixed-size frame (`meeting`) and check that they agree
(`agreement`), and what did not fit in the frame is sent point to point (`moving`, `reducing`, `transfer`).
"""

from batchwire.collectives.handle import Handle
from batchwire.collectives.moves import td_all_gather, td_all_to_all, td_broadcast, td_gather, td_scatter
from batchwire.collectives.reductions import td_all_reduce, td_reduce, td_reduce_scatter

__all__ = [
    "Handle",
    "td_all_gather",
    "td_all_reduce",
    "td_all_to_all",
    "td_broadcast",
    "td_gather",
    "td_reduce",
    "td_reduce_scatter",
    "td_scatter",
]
