"""Only gloo's TCP transport on Linux takes a message that is shorter than its buffer. The others wait for ever."""

import collections
import contextlib
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from tensordict import TensorDict

import batchwire as bw
from tests.distributed.spmd import forced

LINUX, MAC, WINDOWS, LINUX_UV = ("linux", None), ("darwin", None), ("win32", None), ("linux", "UV")


def _make_every_kind_of_call(group, rank, size, widths):
    for width in widths:
        rows = torch.arange(size * width).reshape(size, width)
        mine = TensorDict(x=rows + rank, odd=torch.ones(size, 3, dtype=torch.uint8), batch_size=[size])
        total = rows * size + sum(range(size))
        for options in ({"group": group}, {"group": group, "check": False}):
            everyone = torch.stack([rows + peer for peer in range(size)])
            assert torch.equal(bw.td_all_gather(mine, **options)["x"], everyone)
            assert torch.equal(bw.td_all_reduce(mine, "sum", async_op=True, **options).wait()["x"], total)
            assert torch.equal(bw.td_reduce_scatter(mine, "sum", **options)["x"], total[rank])
            assert torch.equal(bw.td_all_to_all(mine, **options)["x"], everyone[:, rank])
            assert torch.equal(bw.td_broadcast(mine if rank == 0 else None, 0, **options)["x"], rows)
            assert torch.equal(bw.td_scatter(mine, 0, **options)["x"], rows[rank])
            gathered, reduced = bw.td_gather(mine, 0, **options), bw.td_reduce(mine, 0, "sum", **options)
            assert rank or (torch.equal(gathered["x"], everyone) and torch.equal(reduced["x"], total))
        assert len(bw.td_all_gather(mine[:rank], mode="cat", group=group)) == sum(range(size))
    long_text = {"text": "x" * 100 * max(widths)}
    assert bw.td_broadcast(long_text if rank == 0 else None, 0, group=group) == long_text
    with pytest.raises(bw.MismatchError):
        bw.td_all_gather(torch.zeros(1 + 30_000 * rank), group=group)


def _lengths_of_messages(systems, wire):
    """For each of "send" and "recv", and each sender, receiver and tag, the bytes of the messages in order."""
    rank, size = dist.get_rank(), dist.get_world_size()
    lengths = collections.defaultdict(list)

    def recording(verb):
        real = getattr(dist.ProcessGroup, verb)

        def post(group, tensors, peer, tag):
            ends = (rank, peer) if verb == "send" else (peer, rank)
            lengths[verb, *ends, tag].append(tensors[0].nbytes)
            return real(group, tensors, peer, tag)

        return mock.patch.object(dist.ProcessGroup, verb, post)

    group = dist.new_group()
    platform, transport = systems[rank]
    environment = {"GLOO_DEVICE_TRANSPORT": transport} if transport else {}
    with contextlib.ExitStack() as stack:
        for context in (forced(wire), recording("send"), recording("recv")):
            stack.enter_context(context)
        with mock.patch.object(sys, "platform", platform), mock.patch.dict(os.environ, environment):
            bw.td_all_gather(torch.zeros(1), group=group)  # A group's first call looks at the system.
        # In the handshake, and too large for it. The "direct" wire's messages are tiny.
        _make_every_kind_of_call(group, rank, size, (1, 50) if wire == "direct" else (1, 30_000))
    dist.barrier()
    dist.destroy_process_group(group)
    return dict(lengths)


def _senders_of_short_messages(ranks, systems, wire="inline"):
    lengths = collections.ChainMap(*ranks.run(len(systems), _lengths_of_messages, systems, wire))
    sent = {key[1:]: value for key, value in lengths.items() if key[0] == "send"}
    received = {key[1:]: value for key, value in lengths.items() if key[0] == "recv"}
    assert sent.keys() == received.keys()
    assert {sender for sender, _, _ in sent} == set(range(len(systems)))
    return {key[0] for key in sent if sent[key] != received[key]}


@pytest.mark.parametrize("wire", ["inline", "direct"])
def test_off_linux_tcp_every_message_is_as_long_as_its_buffer(ranks, wire):
    assert _senders_of_short_messages(ranks, [MAC, WINDOWS, LINUX_UV], wire) == set()


@pytest.mark.skipif(sys.platform != "linux", reason="needs gloo's TCP transport")
def test_linux_tcp_leaves_out_unused_bytes_and_ranks_need_not_agree_on_that(ranks):
    assert _senders_of_short_messages(ranks, [LINUX, ("linux", "TCP_TLS"), ("linux", "TCP")]) == {0, 2}
