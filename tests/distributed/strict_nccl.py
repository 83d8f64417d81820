"""A stand-in for NCCL over real gloo groups, which fails on whatever NCCL forbids or might hang on."""

import collections
import concurrent.futures
import contextlib
import weakref
import zlib
from unittest import mock

import torch
import torch.distributed as dist

from batchwire.collectives import channel

DTYPES = {torch.uint8, torch.int8, torch.int32, torch.int64}
DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
OPS = (dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN, dist.ReduceOp.MAX)
# Each collective's methods, under their present and earlier names.
METHODS = {
    "all-gather": ("all_gather_single", "_allgather_base"),
    "reduce-scatter": ("reduce_scatter_single", "_reduce_scatter_base"),
    "all-to-all": ("all_to_all_single", "alltoall_base"),
    "all-reduce": ("allreduce",),
    "reduce": ("reduce",),
    "broadcast": ("broadcast",),
}


class Forbidden(AssertionError):
    """NCCL would have refused this call, hung on it, or given wrong data."""


class Work:
    """As on a GPU's stream, the output holds nothing of use until someone has waited."""

    def __init__(self, is_completed, finish):
        self.is_completed, self._finish = is_completed, finish

    def wait(self):
        finish, self._finish = self._finish, lambda: None
        finish()
        return True


@contextlib.contextmanager
def strict_nccl(device="cpu"):
    """Makes every group look like NCCL's, for buffers on `device`. Yields a list that gets each call's name."""
    device, calls = torch.device(device), []
    with contextlib.ExitStack() as stack:

        def patch(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value))

        patch(dist, "get_backend_config", lambda group: f"{device.type}:nccl")
        patch(channel, "_FACTS", weakref.WeakKeyDictionary())
        for name, methods in METHODS.items():
            method = next(method for method in methods if hasattr(dist.ProcessGroup, method))
            patch(dist.ProcessGroup, method, _collective(name, getattr(dist.ProcessGroup, method), device, calls))
        for name in ("send", "recv"):
            patch(dist.ProcessGroup, name, _message(name, getattr(dist.ProcessGroup, name), device, calls))
        patch(dist.ProcessGroup, "recv_anysource", lambda *_: _require(False, "a receive from any rank"))
        patch(dist, "batch_isend_irecv", _batch(dist.batch_isend_irecv))
        yield calls


def _require(condition, problem):
    if not condition:
        raise Forbidden(problem)


def _staged(tensor, device):
    """Checks a buffer, and returns a copy for gloo."""
    _require(tensor.device == device, f"a buffer on {tensor.device}, not on {device}")
    _require(tensor.is_contiguous() and not tensor.is_neg(), "a buffer that is not contiguous")
    _require(tensor.dtype in DTYPES, f"the dtype {tensor.dtype}")
    return tensor.detach().to("cpu", copy=True)


def _collective(name, real, device, calls):
    def call(group, *arguments):
        calls.append(name)
        *arguments, options = arguments
        in_place = len(arguments) == 1
        tensors, splits = (arguments[0], []) if in_place else (arguments[:2], arguments[2:])
        copies = [_staged(tensor, device) for tensor in tensors]
        output, op = tensors[0], getattr(options, "reduceOp", None)
        _require(op is None or op.op in OPS, f"the op {op and op.op}")
        sizes = None if splits else [tensor.numel() for tensor in tensors]
        described = name, [tensor.dtype for tensor in tensors], sizes, op and op.op, getattr(options, "rootRank", None)
        _compare(group, described, splits)
        work = real(group, *([copies] if in_place else copies), *splits, options)
        untouched = name == "broadcast" and options.rootRank == group.rank()
        if not untouched:
            output.detach().fill_(77)

        def finish():
            work.wait()
            if not untouched:
                output.detach().copy_(copies[0])

        return Work(work.is_completed, finish)

    return call


def _compare(group, described, splits):
    """Fails on every rank unless all are in the same call, and each expects as much as is sent to it."""
    size = group.size()
    receives, sends = (sizes or [0] * size for sizes in splits or ([], []))
    local = torch.tensor([zlib.crc32(repr(described).encode()), *receives, *sends], device="cpu")
    everyone = local.new_empty(size, len(local))
    group.allgather([list(everyone)], [local]).wait()
    _require(everyone[:, 0].eq(local[0]).all(), f"ranks in different calls; this one's is {described}")
    _require(torch.equal(everyone[:, 1 : size + 1], everyone[:, size + 1 :].T), "splits that do not match")


def _message(name, real, device, calls):
    def call(group, tensors, peer, tag):
        calls.append(name)
        _require(tag == 0, "a tag")
        (tensor,) = tensors
        copy, nbytes = _staged(tensor, device), torch.tensor(tensor.nbytes, device="cpu")
        works = [real(group, [nbytes], peer, 1), real(group, [copy], peer, 0)]
        # gloo's messages are completed only by a wait.
        pool = concurrent.futures.ThreadPoolExecutor(1)
        arrival = pool.submit(lambda: [work.wait() for work in works])
        pool.shutdown(wait=False)

        def finish():
            arrival.result()
            _require(nbytes == tensor.nbytes, "a message of another size than its buffer")
            if name == "recv":
                tensor.detach().copy_(copy)

        return Work(arrival.done, finish)

    return call


def _batch(real):
    def call(ops):
        most = max(collections.Counter((op.op, op.peer) for op in ops).values())
        _require(most == 1, "a group with several messages for one peer, which has no bound")
        return real(ops)

    return call
