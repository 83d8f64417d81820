"""The stand-in for NCCL is of use only if it fails when it should."""

import pytest
import torch
import torch.distributed as dist

from tests.distributed.spmd import on_ranks
from tests.distributed.strict_nccl import Forbidden, strict_nccl


@on_ranks(2)
def test_the_stand_in_refuses_what_nccl_forbids(rank, world_size):
    ones, peer = torch.ones(4), 1 - rank
    with strict_nccl():
        for problem, call in [
            ("different calls", lambda: dist.all_reduce(ones[rank:])),
            ("different calls", lambda: dist.all_reduce(ones.int() if rank else ones)),
            ("different calls", lambda: dist.all_reduce(ones) if rank else dist.broadcast(ones, 0)),
            ("different calls", lambda: dist.all_reduce(ones, dist.ReduceOp.MAX if rank else dist.ReduceOp.MIN)),
            ("different calls", lambda: dist.broadcast(ones, rank)),
            ("splits", lambda: dist.all_to_all_single(torch.ones(4), ones, [2, 2], [1, 3])),
            ("dtype", lambda: dist.all_reduce(ones.short())),
            ("op", lambda: dist.all_reduce(ones.int(), dist.ReduceOp.BAND)),
            ("not contiguous", lambda: dist.all_reduce(ones[::2])),
            ("buffer on meta", lambda: dist.all_reduce(ones.to("meta"))),
            ("tag", lambda: dist.isend(ones, peer, tag=3)),
            ("any rank", lambda: dist.irecv(ones)),
            ("no bound", lambda: dist.batch_isend_irecv([dist.P2POp(dist.isend, ones, peer)] * 2)),
        ]:
            with pytest.raises(Forbidden, match=problem):
                call()
        if rank:
            with pytest.raises(Forbidden, match="another size"):
                dist.recv(torch.ones(4), 0)
        else:
            dist.send(ones[1:], 1)
        work = dist.all_reduce(ones, async_op=True)
        assert not ones.eq(2).any()
        work.wait()
        assert ones.eq(2).all()
