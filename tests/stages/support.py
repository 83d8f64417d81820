"""Reads the parameters that a stage draws, so that torchvision can be given the same."""

import numpy as np
import torch
from scipy.stats import ks_2samp
from tensordict import TensorDict
from torchvision.transforms.v2 import functional as F

import batchwire as bw
from batchwire.pixels import programs
from batchwire.pixels.viewport import whole_viewports
from batchwire.rng import rng_key_of, uniforms

DRAWS = 3000


def first_batch(ds, *stages, **options):
    return bw.Loader(ds, len(ds), stages=stages, **options).peek()


def load(ds, *stages, **options):
    return first_batch(ds, *stages, **options)["image"]


def repeated(pixels, count):
    return TensorDict({"image": torch.from_numpy(pixels).expand(count, *pixels.shape)}, [count])


def drawn(stage, height, width, positions, stage_number=0):
    """The viewports that a stage makes, at epoch 0, as the random stage with that number."""
    viewports = whole_viewports(np.tile([height, width], (len(positions), 1)))
    stage.edit(viewports, rng_key_of(0, 0, f"stage {stage_number}"), np.array(positions))
    return viewports[:, 0], viewports[:, 1]


def programs_of(stage, height, width, positions, stage_number=0):
    """Likewise, the programs that it writes."""
    written = np.zeros((len(positions), stage.slots), programs.OP)
    draws = uniforms(rng_key_of(0, 0, f"stage {stage_number}"), np.array(positions), stage.draws)
    stage.write(written, draws, np.tile([height, width], (len(positions), 1)))
    return written


def replay(op, value, fill=0):
    """What torchvision makes of an image, a mask or boxes, given one op's parameters."""
    amount = float(op["amount"])
    if op["code"] == programs.WARP:
        shift, shear, centre = (
            [float(op[f"{name}_x"]), float(op[f"{name}_y"])] for name in ("shift", "shear", "centre")
        )
        mode = F.InterpolationMode("bilinear" if op["bilinear"] else "nearest")
        return F.affine(value, float(op["angle"]), shift, float(op["scale"]), shear, mode, fill, centre)
    return {
        programs.NOTHING: lambda: value,
        programs.BRIGHTNESS: lambda: F.adjust_brightness(value, amount),
        programs.CONTRAST: lambda: F.adjust_contrast(value, amount),
        programs.SATURATION: lambda: F.adjust_saturation(value, amount),
        programs.HUE: lambda: F.adjust_hue(value, amount),
        programs.SHARPNESS: lambda: F.adjust_sharpness(value, amount),
        programs.POSTERIZE: lambda: F.posterize(value, int(amount)),
        programs.SOLARIZE: lambda: F.solarize(value, amount),
        programs.STRETCH: lambda: F.autocontrast(value),
        programs.EQUALIZE: lambda: F.equalize(value),
    }[op["code"]]()


def torchvision_draws(transform, height, width):
    image = torch.empty(3, height, width, dtype=torch.uint8)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return [transform.make_params([image]) for _ in range(DRAWS)]


def assert_same_distribution(ours, theirs):
    assert ks_2samp(np.asarray(ours, float), np.asarray(theirs, float), method="asymp").pvalue > 0.001


def assert_within_rounding(got, expected, odd_share=0.0):
    """`odd_share` of the values may differ by more: those for which the nearest pixel is a tie."""
    assert got.shape == expected.shape
    error = (got.double() - expected.double()).abs()
    assert (error > 1).double().mean() <= odd_share
    assert error[error <= 1].mean() < 0.5
