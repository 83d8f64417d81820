"""The kernels that resample, render, warp and recolour images."""
