import pytest

from tests.ffcv.pipelines import write_files


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("ffcv"))
