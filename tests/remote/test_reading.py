import functools
import http.server
import itertools
import json
import pickle
import sys
import threading
import traceback

import pytest
import torch

import batchwire as bw
from batchwire.data.remote import download, location
from tests.helpers import assert_same_batches, pack, training_stages
from tests.remote.store import PART_ROWS, checked_rows, eventually, table


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("workers", [0, 3])
def test_batches_are_those_of_a_local_copy_and_each_part_is_downloaded_once(store, shuffle, workers):
    remote, local = store.fill(6).open(), bw.open(store.folder)
    assert (len(remote), remote.schema, store.downloads()) == (len(local), local.schema, [])
    loaders = [bw.Loader(data, 7, shuffle, num_workers=workers) for data in (remote, local)]
    for _ in range(2):
        assert_same_batches(*loaders)
    assert sorted(store.downloads()) == list(range(6))
    assert loaders[0].state_dict() == loaders[1].state_dict()


@pytest.mark.filterwarnings("ignore:.*(quasi|over its limit)")
@pytest.mark.parametrize("room", [None, 1])
def test_every_kind_of_key_comes_through_a_cache_of_any_size(store, photos, room):
    samples = [
        {"image": pixels, "meta": {"name": "é" * i, "flag": i % 2 == 0, "z": torch.full((2,), 1j * i)}}
        | {"tokens": list(range(i)), "blob": bytes(i), "json": [i, None]}
        for i, pixels in enumerate(photos)
    ]
    fields = {"tokens": bw.fields.Ragged(torch.int64), "blob": bw.fields.Bytes(), "json": bw.fields.Json()}
    local = pack(store.folder, samples, {"image": bw.fields.Image(quality=90), **fields}, part_size=8000)
    assert len(list(store.folder.glob("*.arrow"))) > 3
    remote = bw.open(store.url, storage_options=store.options, cache_limit=room)
    got, expected = (next(iter(bw.Loader(data, 10, True, stages=training_stages()))) for data in (remote, local))
    assert list(got.keys(True, True)) == list(expected.keys(True, True))
    for key, value in expected.items(True, True):
        assert torch.equal(got[key], value)
    for key in (("meta", "name"), "blob", "json"):
        assert list(got[key]) == list(expected[key])


def test_rows_can_be_indexed_pickled_and_packed_again(store, tmp_path):
    remote = store.fill(5).open(room=3)
    rows = [70, 3, 40, 3, 20, -1]
    for data in (remote, pickle.loads(pickle.dumps(remote)), pack(tmp_path / "again", remote)):
        assert checked_rows([data[rows], data[15:17], data[33][None]]) == [70, 3, 40, 3, 20, 79, 15, 16, 33]


def test_parts_arrive_before_they_are_read(store):
    batches = iter(bw.Loader(store.fill(4).open(), 4, num_workers=0))
    next(batches)
    eventually(lambda: len(store.cached()) == 4)
    store.on_get = None
    assert checked_rows(batches) == list(range(4, 4 * PART_ROWS))


def test_a_failed_request_is_repeated_from_where_it_failed(store, monkeypatch):
    monkeypatch.setattr(download, "PIECE_BYTES", 5000)
    requests = itertools.count()

    def two_in_three_fail(file, start, data):
        if next(requests) % 3 != 2:
            raise ConnectionResetError
        return data

    store.fill(1).on_get = two_in_three_fail
    assert checked_rows([store.open()[:]]) == list(range(PART_ROWS))
    starts = [int(line.split()[1]) for line in store.log.read_text().splitlines()]
    assert starts == [start for start in range(0, store.parts[0].bytes, 5000) for _ in range(3)]


def test_the_pauses_between_tries_grow(monkeypatch):
    monkeypatch.undo()

    class Clock(threading.Event):
        def wait(self, seconds):
            pauses.append(seconds)

    pauses = []
    with pytest.raises(OSError, match="failed 9 times"):
        location.Location("memory://nowhere", None).request("file", lambda *_: 1 / 0, Clock())
    assert all(later > earlier for earlier, later in zip(pauses, pauses[2:], strict=False))
    assert 30 < sum(pauses) < 100


DAMAGE = {
    "flipped": lambda data: data[:2000] + bytes([data[2000] ^ 1]) + data[2001:],
    "short": lambda data: data[:-1],
    "long": lambda data: data + b"\0",
    "empty": lambda data: b"",
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_bytes_damaged_on_the_way_are_downloaded_again(store, damage):
    store.fill(2).on_get = lambda file, start, data: damage(data) if len(store.downloads()) < 3 else data
    assert checked_rows([store.open()[:]]) == list(range(2 * PART_ROWS))
    assert store.downloads() == [0, 0, 0, 1]


@pytest.mark.parametrize("damage", [*DAMAGE.values(), None], ids=[*DAMAGE, "missing"])
def test_a_damaged_object_is_named_when_its_batch_is_due_and_is_not_kept(store, damage):
    path = store.fill(3).folder / store.parts[1].file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    batches = iter(bw.Loader(store.open(), 4))
    assert checked_rows(itertools.islice(batches, 4)) == list(range(PART_ROWS))
    with pytest.raises(bw.FormatError, match=f"{store.url}/{path.name}. is (damaged|missing)"):
        next(batches)
    assert not store.cached(f"{store.parts[1].sha256}*.part")
    with pytest.raises(bw.FormatError, match=path.name):
        bw.verify(store.url, storage_options=store.options, progress=False)


def test_a_lasting_failure_is_raised_in_the_loop_and_the_next_loop_tries_again(store):
    def second_part_fails(file, start, data):
        if file == store.parts[1].file:
            raise TimeoutError("no answer\x1b[2J")
        return data

    store.fill(3).on_get = second_part_fails
    loader = bw.Loader(store.open(), 8, num_workers=1)
    with pytest.raises(bw.StageError, match=f"{store.parts[1].file}.: failed 9 times.*no answer") as caught:
        list(loader)
    assert "\x1b" not in str(caught.value)
    assert store.downloads().count(1) <= 2 * 9  # Once ahead, and once when it was due.
    store.on_get = lambda file, start, data: data
    assert checked_rows(loader) == list(range(3 * PART_ROWS))


def test_break_does_not_wait_for_a_request_that_hangs(store):
    answer, hung = threading.Event(), []

    def all_but_the_first_hang(file, start, data):
        if file != store.parts[0].file:
            hung.append(file)
            answer.wait(100)
            hung.remove(file)
        return data

    store.fill(8).on_get = all_but_the_first_hang
    loader = bw.Loader(store.open(), 2, num_workers=2)
    for _ in loader:
        eventually(lambda: len(hung) >= 4)
        break
    assert len(hung) >= 4
    answer.set()
    assert checked_rows(loader) == list(range(8 * PART_ROWS))


def test_leaving_one_loop_does_not_disturb_another(store):
    data = store.fill(6).open()
    first, second = iter(bw.Loader(data, 4)), iter(bw.Loader(data, 4))
    batches = [next(first), next(second)]
    first.close()
    assert checked_rows([batches[1], *second]) == list(range(6 * PART_ROWS))


def test_credentials_are_in_no_message_and_no_state(store):
    def fail(file, start, data):
        raise OSError("GET https://me:hunter2@host/x?signature=c0ffee https://c0ffee@host with swordfish and hunter2")

    url = store.fill(1).url.replace("://", "://me:hunter2@host")
    data = bw.open(url, storage_options={**store.options, "client_kwargs": {"secret_key": "swordfish"}})
    loader = bw.Loader(data, 4)
    store.on_get = fail
    with pytest.raises(bw.StageError, match="GET https://host/x https://host with") as failure:
        list(loader)
    with pytest.raises(FileNotFoundError) as absence:
        bw.open(url + "/nothing?token=c0ffee", storage_options=store.options)
    reports = [*traceback.format_exception(failure.value, limit=0), *traceback.format_exception(absence.value, limit=0)]
    shown = " ".join([*reports, repr(data), str(loader.plan), json.dumps(loader.state_dict())])
    assert not [secret for secret in ("hunter2", "swordfish", "c0ffee") if secret in shown]


def test_a_web_server_that_knows_no_ranges_will_do(store, monkeypatch):
    monkeypatch.setattr(download, "PIECE_BYTES", 5000)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=store.fill(2).folder.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            data = bw.open(f"http://127.0.0.1:{server.server_port}/store/?token=1")
            assert checked_rows(bw.Loader(data, 5)) == list(range(2 * PART_ROWS))
        finally:
            server.shutdown()


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ImportError, match='pip install "s3fs"'):
        bw.open("memory://train")


def test_bad_arguments_are_refused(store):
    store.fill(1)
    for limit in (0, -1, "10GB", 1.5, True):
        with pytest.raises(ValueError, match="cache_limit must be"):
            bw.open(store.url, storage_options=store.options, cache_limit=limit)
    for argument in ({"cache_limit": 1}, {"cache_dir": "cache"}, {"storage_options": {}}):
        for data in (store.folder, table(1)):
            with pytest.raises(TypeError, match="for URLs"):
                bw.open(data, **argument)
    with pytest.raises(ValueError, match="Protocol not known"):
        bw.open("unheard-of://train")
    with pytest.raises(FileNotFoundError, match="no dataset at"):
        bw.open(store.url + "/nothing", storage_options=store.options)
    with pytest.raises(OSError, match="another cache_dir="):
        bw.open(store.url, storage_options=store.options, cache_dir=store.log)[0]
    (store.folder / "manifest.json").write_text("{")
    with pytest.raises(bw.FormatError, match=f"{store.url}/manifest.json"):
        store.open()


def test_the_default_window_keeps_a_quasi_epoch_within_the_cache(store, recwarn):
    store.fill(24)
    loader = bw.Loader(store.open(room=12.5), PART_ROWS // 10, "quasi", num_workers=0, return_index=True)
    parts = torch.cat([batch["index"] for batch in loader]) // PART_ROWS
    assert len(parts[:PART_ROWS].unique()) == 2  # Two windows are a third of the cache.
    assert sorted(store.downloads()) == list(range(24))
    assert [str(warning.message) for warning in recwarn] == []
