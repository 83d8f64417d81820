from buffers_with import workloads as w
from torchrl.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer, TensorDictReplayBuffer
from torchrl.objectives.value import GAE


def contenders(size):
    steps, errors = w.as_tensordict(w.transitions(size)), w.td_errors()
    step, rollout = w.as_tensordict(w.transitions(w.NUM_ENVS)), w.rollout_tensordict()
    for kind in (ReplayBuffer, TensorDictReplayBuffer):
        uniform = kind(storage=LazyTensorStorage(size), batch_size=w.BATCH_SIZE)
        sampler = PrioritizedSampler(size, w.ALPHA, w.BETA)
        prioritised = kind(storage=LazyTensorStorage(size), sampler=sampler, batch_size=w.BATCH_SIZE)
        uniform.extend(steps.copy())
        prioritised.extend(steps.copy())

        def sample(replay=uniform):
            batch = replay.sample()
            return batch["observation"], batch["next", "observation"]

        def sample_and_update(replay=prioritised):
            batch, info = replay.sample(return_info=True)
            replay.update_priority(info["index"], next(errors))
            return batch["observation"], batch["next", "observation"]

        yield "R1", sample
        yield "R2", sample_and_update
        yield "R3", lambda replay=uniform: replay.extend(step)
    for vectorized in (True, False):
        estimator = GAE(gamma=w.GAMMA, lmbda=w.LMBDA, value_network=None, vectorized=vectorized)
        yield "R4", lambda estimator=estimator: estimator(rollout)["advantage"]
