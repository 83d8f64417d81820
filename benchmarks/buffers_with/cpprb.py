import cpprb
import torch
from buffers_with import workloads as w


def contenders(size):
    steps, step, errors = w.transitions(size), w.transitions(w.NUM_ENVS), w.td_errors()
    fields = {name: {"shape": array.shape[1:], "dtype": array.dtype} for name, array in steps.items()}
    uniform, prioritised = cpprb.ReplayBuffer(size, fields), cpprb.PrioritizedReplayBuffer(size, fields, alpha=w.ALPHA)
    uniform.add(**steps)
    prioritised.add(**steps)

    def as_tensors(arrays):
        batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return batch["observation"], batch["next_observation"]

    def sample_and_update():
        arrays = prioritised.sample(w.BATCH_SIZE, w.BETA)
        prioritised.update_priorities(arrays.pop("indexes"), next(errors).numpy())
        return as_tensors(arrays)

    yield "R1", lambda: as_tensors(uniform.sample(w.BATCH_SIZE))
    yield "R2", sample_and_update
    yield "R3", lambda: uniform.add(**step)
