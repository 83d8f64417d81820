"""`td[index]` on a TensorDict in memory."""

import torch
from loaders.workloads import arrays
from tensordict import TensorDict


def prepare(workload, photos, scratch, target):
    torch.save([torch.from_numpy(array) for array in arrays(workload, photos)], target)


def epochs(name, workload, target, threads):
    torch.set_num_threads(threads)
    data = TensorDict(dict(zip("xy", torch.load(target), strict=True)), [workload.samples])

    def epoch():
        for index in torch.randperm(workload.samples).split(workload.batch_size):
            batch = data[index]
            yield batch["x"], batch["y"]

    return epoch
