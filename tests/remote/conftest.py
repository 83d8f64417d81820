import pytest

from batchwire.data.remote import location
from tests.remote.store import Store, downloads_have_ended, eventually


@pytest.fixture
def store(tmp_path, cache_home):
    yield Store(tmp_path)
    eventually(downloads_have_ended)


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(location, "PAUSES", [pause / 1000 for pause in location.PAUSES])
