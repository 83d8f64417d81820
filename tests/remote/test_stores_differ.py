import itertools
import warnings

import pytest

import batchwire as bw
from batchwire.data.remote import download
from tests.helpers import pack
from tests.remote.server import HANG_UP, IF_MATCH, serving
from tests.remote.store import checked_rows, downloads_have_ended, eventually, table

over_both = pytest.mark.parametrize("protocol", ["http", "s3"])
BUSY = [(503, "ServiceUnavailable"), (429, "TooManyRequests"), (500, "InternalError"), (502, "BadGateway")]


@pytest.fixture
def server(cache_home):
    """It holds a dataset of five rows."""
    with serving() as running:
        write(running, table(5), "create")
        running.requests.clear()
        yield running
        eventually(downloads_have_ended)


def write(server, samples, mode="append"):
    url, options = server.address("s3")
    pack(url, samples, mode=mode, storage_options=options)


def opened(server, protocol):
    url, options = server.address(protocol)
    return bw.open(url, storage_options=options)


def rows(server, protocol="s3"):
    return checked_rows([opened(server, protocol)[:]])


def failing(suffix, refusal, times=None):
    """For `Server.fail`: refuses the first requests for names with this suffix, or all of them."""
    count = itertools.count()
    return lambda method, name: refusal if name.endswith(suffix) and (not times or next(count) < times) else None


@pytest.mark.parametrize("store", ["takes both", "compares the quotes too", "requires quotes", "refuses quotes"])
def test_an_append_that_another_overtakes_keeps_both_however_the_store_spells_etags(server, store):
    def another_commits_first(method, name):
        if (method, name) == ("PUT", "manifest.json"):
            server.fail = lambda *_: None
            write(server, table(5, 5))

    server.if_match, server.fail = IF_MATCH[store], another_commits_first
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*conditional")
        write(server, table(5, 10))
    assert rows(server) == list(range(15))
    assert len(server.names()) == 4


@pytest.mark.parametrize("store", ["ignores it", "always fails", "does not implement it"])
def test_a_store_whose_conditions_do_not_work_is_written_with_a_warning(server, store):
    server.if_match = IF_MATCH[store]
    with pytest.warns(UserWarning, match="no conditional writes"):
        write(server, table(5, 5))
    assert rows(server) == list(range(10))
    assert len(server.names()) == 3


@pytest.mark.filterwarnings("error:.*conditional")
@pytest.mark.parametrize("step", range(3))
def test_a_busy_store_is_not_taken_for_one_without_conditions(server, step):
    puts = itertools.count()
    server.fail = lambda method, name: BUSY[0] if method == "PUT" and next(puts) == step else None
    write(server, table(5, 5))
    assert rows(server) == list(range(10))


def test_a_writer_need_not_be_allowed_to_delete(server):
    server.fail = lambda method, name: (403, "AccessDenied") if method == "DELETE" else None
    write(server, table(5, 5))
    assert rows(server) == list(range(10))


@over_both
@pytest.mark.parametrize("refusal", BUSY, ids=str)
@pytest.mark.parametrize("file", ["manifest.json", ".arrow"])
def test_a_busy_server_is_asked_again(server, protocol, refusal, file):
    server.fail = failing(file, refusal, times=8)
    assert rows(server, protocol) == list(range(5))


def test_s3s_timeout_is_tried_again_despite_its_status(server):
    server.fail = failing(".arrow", (400, "RequestTimeout"), times=2)
    write(server, table(5, 5))
    assert rows(server) == list(range(10))


@over_both
def test_a_server_that_stays_busy_is_not_said_to_lack_the_dataset(server, protocol):
    server.fail = failing("manifest.json", BUSY[0])
    url, options = server.address(protocol)
    for attempt in (bw.open, bw.verify):
        with pytest.raises(ConnectionError, match=r"manifest\.json.*failed 9 times.*HTTP status 503"):
            attempt(url, storage_options=options)


def test_a_web_server_that_hangs_up_is_asked_again_and_not_said_to_lack_the_dataset(server):
    server.fail = failing("manifest.json", HANG_UP)
    with pytest.raises(ConnectionError, match="failed 4 times"):
        opened(server, "http")
    server.fail = failing("manifest.json", HANG_UP, times=4)
    assert rows(server, "http") == list(range(5))


@over_both
@pytest.mark.parametrize(
    ("refusal", "kind", "words"),
    [
        ((403, "AccessDenied"), PermissionError, "access was refused .HTTP status 403.*credentials"),
        ((403, "UserSuspended"), PermissionError, "access was refused .HTTP status 403.*credentials"),
        ((401, "Unauthorized"), PermissionError, "access was refused .HTTP status 401.*credentials"),
        ((400, "InvalidRequest"), ConnectionError, "HTTP status 400"),
    ],
    ids=["denied", "suspended", "unauthorized", "invalid"],
)
def test_a_refusal_is_reported_at_once(server, protocol, refusal, kind, words):
    data = opened(server, protocol)
    server.requests.clear()
    server.fail = failing("", refusal)
    with pytest.raises(kind, match=f"part-00000.*{words}"):
        data[0]
    assert len(server.requests) == 1
    with pytest.raises(kind, match=f"manifest.json.*{words}"):
        opened(server, protocol)
    assert len(server.requests) <= 3  # fsspec follows a failed HEAD with a GET.


@over_both
def test_only_a_missing_manifest_means_that_there_is_no_dataset(server, protocol):
    del server.objects["/bucket/train/manifest.json"]
    with pytest.raises(FileNotFoundError, match="there is no dataset"):
        opened(server, protocol)


@over_both
@pytest.mark.parametrize("length", [0, 2000])
def test_a_part_that_ends_where_a_request_begins_is_called_damaged(server, protocol, length, monkeypatch):
    monkeypatch.setattr(download, "PIECE_BYTES", 1000)
    [path] = [path for path in server.objects if path.endswith(".arrow")]
    server.objects[path] = server.objects[path][:length]
    with pytest.raises(bw.FormatError, match=r"part-00000.*is damaged"):
        rows(server, protocol)
