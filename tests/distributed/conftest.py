import pytest

from tests.distributed.harness import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """`ranks.run(world_size, fn, *args)` calls `fn` on the ranks of a real default process group."""
    pool = Ranks(tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.close()
