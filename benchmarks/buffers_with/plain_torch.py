"""The storage that training code for GPU simulators has: a tensor for each key, with time first."""

import itertools

import torch
from buffers_with import workloads as w


def contenders(size):
    leaves = list(w.wide_step().values(include_nested=True, leaves_only=True))
    stores = [torch.zeros(size // w.MANY_ENVS, *leaf.shape, dtype=leaf.dtype) for leaf in leaves]
    positions = itertools.cycle(range(size // w.MANY_ENVS))

    def add():
        position = next(positions)
        for store, leaf in zip(stores, leaves, strict=True):
            store[position].copy_(leaf)

    yield "R5", add
