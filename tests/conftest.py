import contextlib
import multiprocessing
import os
import secrets
import sys
import traceback
from pathlib import Path

# Kernels check no bounds in use. The tests turn the checks on, unless asked to run as users do.
if not os.environ.get("BATCHWIRE_UNCHECKED"):
    os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
# Tests share the cores, so idle torch threads should not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# botocore would otherwise ask the network for credentials that a test left out.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

import pytest
import tensordict
from hypothesis import HealthCheck, settings

import batchwire as bw
from tests import s3server
from tests.helpers import PHOTO_SIZES, photo

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except IndexError as error:
        is_of_names = "self.tensordicts[0].names" in "".join(traceback.format_exception(error))
        if is_of_names and tensordict.__version__.startswith("0.14."):
            pytest.skip("tensordict 0.14 cannot hold text in a batch of no rows")
        raise


@pytest.fixture(autouse=True)
def start_method():
    """Tests give lambdas to workers, which needs fork. Python 3.14, and importing TorchRL, choose other methods."""
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else None, force=True)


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


@pytest.fixture(scope="session")
def s3_options():
    """The `storage_options` of the server that .ci/run started, or else of one for this process."""
    with contextlib.ExitStack() as stack:
        endpoint = os.environ.get(s3server.ENDPOINT_VARIABLE)
        if not endpoint and not s3server.program():
            pytest.skip(s3server.MISSING)
        yield s3server.options(endpoint or stack.enter_context(s3server.running()))


@pytest.fixture
def s3_url(s3_options, cache_home):
    return f"s3://{s3server.BUCKET}/{secrets.token_hex(8)}"


@pytest.fixture
def cache_home(tmp_path, monkeypatch):
    """Keeps downloads out of the user's own cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"
