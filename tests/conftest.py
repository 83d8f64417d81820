import os
from pathlib import Path

# Kernels check no bounds in use. The tests turn the checks on, unless asked not to.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")

import pytest
from hypothesis import HealthCheck, settings

import batchwire as bw
from tests.helpers import PHOTO_SIZES, photo

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def photos():
    """Real photos of mixed sizes, as uint8 [H, W, 3]."""
    return [photo(height, width, seed) for seed, (height, width) in enumerate(PHOTO_SIZES)]


def _pack(folder, photos, field):
    samples = [{"image": pixels, "label": label} for label, pixels in enumerate(photos)]
    return bw.write(folder, samples, {"image": field}, progress=False)


@pytest.fixture(scope="session")
def lossless(photos, tmp_path_factory):
    return _pack(tmp_path_factory.mktemp("lossless"), photos, bw.fields.Image())


@pytest.fixture(scope="session")
def tiled(photos, tmp_path_factory):
    return _pack(tmp_path_factory.mktemp("tiled"), photos, bw.fields.Image(quality=90))


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("BATCHWIRE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs the public test photos; set BATCHWIRE_TEST_DATA to their folder")
    return folder
