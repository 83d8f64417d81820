import functools
import gc
import os
import signal
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

import batchwire as bw
from batchwire.data.remote import download
from tests import s3server
from tests.helpers import pack
from tests.remote.store import PART_ROWS, ROW_BYTES, checked_rows, children, table

pytestmark = pytest.mark.filterwarnings("ignore:.*has no conditional writes")


class Place:
    def __init__(self, url, options):
        self.url, self.options = url, options

    def write(self, samples, mode="create"):
        return pack(self.url, samples, mode=mode, part_size=PART_ROWS * ROW_BYTES, storage_options=self.options)

    def open(self, **arguments):
        return bw.open(self.url, storage_options=self.options, **arguments)

    def rows(self):
        return checked_rows([self.open()[:]])

    def connect(self):
        files, root = fsspec.url_to_fs(self.url, **self.options)
        files.invalidate_cache()
        return files, root

    def files(self):
        files, root = self.connect()
        return sorted(path.rpartition("/")[2] for path in files.find(root))


@pytest.fixture
def s3(s3_url, s3_options):
    return Place(s3_url, s3_options)


@pytest.fixture(params=["s3", "other"])
def place(request, store):
    return request.getfixturevalue("s3") if request.param == "s3" else Place(store.url, store.options)


@pytest.fixture
def intercept(s3, monkeypatch):
    """`intercept(replacement)` has S3's puts of a manifest go through `replacement(put)`."""
    files, _ = s3.connect()
    real = files.pipe_file

    def install(replacement):
        def pipe_file(path, *arguments, **conditions):
            put = functools.partial(real, path, *arguments, **conditions)
            return replacement(put) if path.endswith("manifest.json") else put()

        monkeypatch.setattr(files, "pipe_file", pipe_file)

    return install


def test_create_append_and_overwrite(place):
    assert checked_rows(bw.Loader(place.write(table(40)), 8)) == list(range(40))
    with pytest.raises(FileExistsError, match='mode="overwrite"'):
        place.write(table(1))
    assert len(place.write(table(20, 40), "append")) == 60
    assert (place.rows(), len(place.files())) == (list(range(60)), 6)
    place.write(table(5, 100), "overwrite")
    assert (place.rows(), len(place.files())) == (list(range(100, 105)), 2)
    bw.verify(place.url, storage_options=place.options, progress=False)


def test_what_was_written_is_a_dataset_on_any_disk(s3, tmp_path):
    s3.write(table(40))
    files, root = s3.connect()
    files.get(root + "/", str(tmp_path / "copy"), recursive=True)
    assert checked_rows([bw.open(tmp_path / "copy")[:]]) == list(range(40))


def test_a_failed_write_publishes_nothing_and_leaves_nothing(place):
    def failing():
        yield from table(3000, 40)
        raise RuntimeError("no more")

    place.write(table(40))
    before = place.files()
    with pytest.raises(bw.SchemaError, match="no more"):
        pack(place.url, failing(), mode="overwrite", part_size=500 * ROW_BYTES, storage_options=place.options)
    assert (place.rows(), place.files()) == (list(range(40)), before)


def test_uploads_are_repeated_and_the_manifest_comes_last(store):
    def first_tries_fail(file):
        assert not (store.folder / "manifest.json").exists()
        tries.append(file)
        if tries.count(file) < 3:
            raise ConnectionResetError

    tries, store.on_put = [], first_tries_fail
    assert checked_rows([Place(store.url, store.options).write(table(40))[:]]) == list(range(40))
    assert len(tries) == 9


def test_a_part_that_never_arrives_fails_the_write(store):
    def last_fails(file):
        if file.startswith("part-00002"):
            raise ConnectionResetError

    store.on_put = last_fails
    with pytest.raises(OSError, match=r"part-00002.*failed 9 times"):
        Place(store.url, store.options).write(table(40))
    assert not list(store.folder.iterdir())


@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
def test_a_killed_write_leaves_the_old_state_and_can_be_repeated(store, tmp_path, mode):
    def die_at_the_last_part():
        tempfile.tempdir = str(tmp_path)
        store.on_put = lambda file: file.startswith("part-00003") and os.kill(os.getpid(), signal.SIGKILL)
        place.write(table(60, 5), mode)

    place = Place(store.url, store.options)
    if mode != "create":
        place.write(table(5))
    with children(die_at_the_last_part, exit_code=-signal.SIGKILL):
        pass
    assert "manifest.json" not in place.files() if mode == "create" else place.rows() == list(range(5))
    place.write(table(60, 5), mode)
    assert place.rows() == list(range(0 if mode == "append" else 5, 65))


def test_a_file_url_is_written_as_a_folder_is(tmp_path, cache_home):
    place = Place(f"file://{tmp_path}/train", None)
    place.write(table(5))
    with warnings.catch_warnings(action="error"):
        place.write(table(5, 5), "append")
    assert place.rows() == checked_rows([bw.open(tmp_path / "train")[:]]) == list(range(10))


def test_other_files_are_neither_written_among_nor_deleted(place):
    files, root = place.connect()
    files.makedirs(root, exist_ok=True)
    files.pipe_file(f"{root}/notes.txt", b"mine")
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        place.write(table(1), "overwrite")
    files.rm_file(f"{root}/notes.txt")
    place.write(table(1))
    others = ["notes.txt", "part-00000-abc.arrow"]
    for name in others:
        files.pipe_file(f"{root}/{name}", b"mine")
    place.write(table(2), "overwrite")
    assert set(others) < set(place.files())


def test_an_open_dataset_gives_its_own_rows_or_an_error(place):
    data = place.write(table(40))
    place.write(table(8, 40), "append")
    assert (len(data), checked_rows([data[:16]])) == (40, list(range(16)))
    place.write(table(40, 1000), "overwrite")
    assert checked_rows([data[:16]]) == list(range(16))
    with pytest.raises(bw.FormatError, match=r"part-00001.*overwritten after it was opened"):
        data[16]


def test_writers_that_append_at_once_lose_no_rows(s3, intercept):
    def all_at_once(put):
        if not hasattr(met, "done"):
            met.done = True
            barrier.wait(60)  # Each has read the same manifest.
        return put()

    s3.write(table(20))
    barrier, met = threading.Barrier(4), threading.local()
    intercept(all_at_once)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda first: s3.write(table(20, first), "append"), (20, 40, 60, 80)))
    assert sorted(s3.rows()) == list(range(100))


@pytest.mark.parametrize(("mine", "theirs"), [("create", "create"), ("overwrite", "append")])
def test_the_writer_that_comes_second_is_refused(s3, intercept, mine, theirs):
    def they_come_first(put):
        intercept(lambda put: put())
        s3.write(table(5, 100), theirs)
        return put()

    if mine == "overwrite":
        s3.write(table(3, 97))
    intercept(they_come_first)
    with pytest.raises(FileExistsError):
        s3.write(table(40), mine)
    assert s3.rows() == list(range(97 if mine == "overwrite" else 100, 105))
    assert len(s3.files()) == (3 if mine == "overwrite" else 2)


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_a_commit_whose_answer_is_lost_counts_once(s3, intercept, mode):
    def unheard(put):
        intercept(lambda put: put())
        put()
        raise TimeoutError

    s3.write(table(5))
    intercept(unheard)
    s3.write(table(5, 5), mode)
    assert s3.rows() == list(range(0 if mode == "append" else 5, 10))
    assert len(s3.files()) == (3 if mode == "append" else 2)


def test_an_unheard_commit_that_was_overwritten_is_not_repeated_without_its_parts(s3, intercept):
    def unheard_and_overwritten(put):
        intercept(lambda put: put())
        put()
        s3.write(table(2, 100), "overwrite")
        raise TimeoutError

    s3.write(table(5))
    intercept(unheard_and_overwritten)
    with pytest.raises(bw.FormatError, match="removed by another writer"):
        s3.write(table(5, 5), "append")
    assert s3.rows() == [100, 101]


def test_a_store_that_ignores_conditions_is_found_out(s3, monkeypatch):
    s3.write(table(5))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*conditional")
        s3.write(table(5, 5), "append")
    files, _ = s3.connect()
    put = files.pipe_file
    monkeypatch.setattr(files, "pipe_file", lambda path, data, **conditions: put(path, data))
    with pytest.warns(UserWarning, match="one process at a time"):
        s3.write(table(5, 10), "append")
    assert (s3.rows(), len(s3.files())) == (list(range(15)), 4)


def test_s3_is_read_in_ranges_and_checked(s3, monkeypatch):
    monkeypatch.setattr(download, "PIECE_BYTES", 5000)
    assert sorted(checked_rows(bw.Loader(s3.write(table(40)), 8, "quasi"))) == list(range(40))
    files, root = s3.connect()
    path = f"{root}/{s3.files()[2]}"
    data = bytearray(files.cat_file(path))
    data[9000] ^= 1
    files.pipe_file(path, bytes(data))
    with pytest.raises(bw.FormatError, match="part-00001"):
        bw.verify(s3.url, storage_options=s3.options, progress=False)


def test_s3_serves_a_forked_child_and_then_its_parent(s3):
    def read():
        gc.collect()
        assert checked_rows([data[16:32]]) == list(range(16, 32))

    data = s3.write(table(48))
    data[0]
    with children(read):
        pass
    assert checked_rows([data[:]]) == list(range(48))


def test_wrong_credentials_fail_before_a_sample_is_read(s3):
    def unread():
        pytest.fail("a sample was read")
        yield

    wrong = Place(s3.url, {**s3.options, "secret": "not-the-secret"})
    for attempt in (wrong.open, lambda: wrong.write(unread())):
        with pytest.raises(PermissionError, match=s3.url) as caught:
            attempt()
        assert "not-the-secret" not in str(caught.value)
        assert s3server.KEY not in str(caught.value)
