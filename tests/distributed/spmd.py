"""Lets the body of a test run on every rank."""

import contextlib
import importlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from batchwire.collectives import channel, handshake, messages, transfer
from batchwire.collectives.delivery import native, point_to_point
from tests.distributed.strict_nccl import strict_nccl

WIRES = ("inline", "gathered", "direct", "native")


def on_ranks(*world_sizes, wires=("inline",)):
    """Run the decorated `body(rank, world_size)` at each world size, over each of the `wires`."""

    def decorate(body):
        @pytest.mark.parametrize("wire", wires)
        @pytest.mark.parametrize("world_size", world_sizes)
        def test(ranks, world_size, wire):
            ranks.run(world_size, _run_body, body.__module__, body.__name__, wire)

        test.body = body
        return test

    return decorate


def _run_body(module, name, wire):
    with forced(wire):
        getattr(importlib.import_module(module), name).body(dist.get_rank(), dist.get_world_size())


@contextlib.contextmanager
def forced(wire, device="cpu"):
    """Makes small inputs in small gloo groups take one of the `WIRES`. On NCCL's, it yields the backend's calls.

    "inline" changes nothing, and "direct" sends them as large inputs go. "gathered" is a small NCCL group, and
    "native" a large one, with inputs that fill several buckets.
    """
    with contextlib.ExitStack() as stack:
        if wire == "direct":
            stack.enter_context(mock.patch.multiple(handshake, _PAYLOAD_BYTES=0, _NOTE_BYTES=0))
            stack.enter_context(mock.patch.multiple(transfer, SMALL_BYTES=48, MESSAGE_BYTES=256))
            stack.enter_context(mock.patch.object(point_to_point, "_BROADCAST_BUCKET_BYTES", (100, 1024)))
        elif wire == "gathered":  # Its messages are written and read as on a device, without NumPy's views.
            stack.enter_context(mock.patch.object(messages, "CPU", None))
        elif wire == "native":
            stack.enter_context(mock.patch.object(channel, "_SMALL_GROUP", 0))
            stack.enter_context(mock.patch.object(native, "_IN_PLACE_BUCKET_BYTES", (200, 4096)))
        yield stack.enter_context(strict_nccl(device)) if wire in ("gathered", "native") else None


def assert_same(actual, expected):
    """Equal in batch sizes, keys, dtypes, shapes and bits."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert bits(actual) == bits(expected), (actual, expected)
        return
    assert actual.batch_size == expected.batch_size
    assert set(actual.keys()) == set(expected.keys())
    for key, value in expected.items():
        assert_same(actual.get(key), value)


def bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    return flat.copy_(tensor.detach().reshape(-1)).view(torch.uint8).tolist() if len(flat) else []
