"""Lets the body of a test run on every rank."""

import contextlib
import importlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from batchwire.collectives import channel, handshake, transfer

WIRES = ("inline", "gathered", "direct", "ordered")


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
def forced(wire):
    """Send small inputs as in a large group ("gathered"), as large ones go ("direct"), or as on NCCL ("ordered")."""
    with contextlib.ExitStack() as stack:
        if wire == "gathered":
            stack.enter_context(mock.patch.object(handshake, "_DIRECT_RANKS", 0))
        elif wire != "inline":
            stack.enter_context(mock.patch.object(handshake, "payload_capacity", return_value=0))
            stack.enter_context(mock.patch.object(handshake, "_NOTE_BYTES", 0))
            stack.enter_context(mock.patch.multiple(transfer, SMALL_BYTES=48, _MESSAGE_BYTES=256))
        if wire == "ordered":
            stack.enter_context(mock.patch.object(channel._facts_of(dist.group.WORLD), "tagged", False))
            stack.enter_context(mock.patch.object(channel, "_FIRST_TAG", 1))  # one tag for every call
        yield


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
