"""Replay and rollout buffers: TensorDicts outside, flat arrays and kernels inside."""
