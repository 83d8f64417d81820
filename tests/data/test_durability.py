import errno
import fcntl
import itertools
import os
import pickle
import resource
import shutil
import signal

import pytest

import batchwire as bw
from batchwire.data.store.manifest import Manifest
from tests.data.faults import at_step, die, start, status_of
from tests.helpers import flat, pack, rows_of

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

OLD, NEW = [0, 1, 2], [10, 11, 12]
STATES = {"create": (None, NEW), "append": (OLD, OLD + NEW), "overwrite": (OLD, NEW)}


def put(folder, rows, mode="create", **options):
    return pack(folder, ({"row": row} for row in rows), mode=mode, **{"part_size": 16, "num_workers": 0, **options})


def stored(folder):
    if not (folder / "manifest.json").exists():
        return None
    bw.verify(folder, num_workers=0, progress=False)
    return bw.open(folder)[:]["row"].tolist()


def strays(folder):
    return {path.name for path in folder.iterdir()} - {"manifest.json", *(p.file for p in Manifest.read(folder).parts)}


def folders(tmp_path, mode):
    """For each step, a folder as it is before a write in this mode."""
    put(tmp_path / "old", OLD)
    for step in itertools.count():
        if mode != "create":
            shutil.copytree(tmp_path / "old", tmp_path / str(step))
        yield step, tmp_path / str(step)


@pytest.mark.parametrize("mode", STATES)
def test_a_kill_at_any_step_leaves_the_old_rows_or_the_new_and_the_next_write_tidies_up(tmp_path, mode):
    def doomed(folder, step):
        with at_step(step, die, {"open", "flush", "fsync", "unlink", "replace", "mkdir", "flock"}):
            put(folder, NEW, mode)

    seen, littered = [], 0
    for step, folder in folders(tmp_path, mode):
        if (status := status_of(start(doomed, folder, step))) == 0:
            break
        assert status == -signal.SIGKILL
        seen.append(stored(folder))
        if seen[-1] is None and folder.exists():
            with pytest.raises(bw.FormatError, match="manifest"):
                bw.open(folder)
        littered += folder.exists() and any(folder.glob(".write-*"))
        put(folder, [99], "append")
        assert stored(folder) == [*(seen[-1] or []), 99]
        assert not strays(folder)
    assert [state for state, _ in itertools.groupby(seen)] == list(STATES[mode])
    assert littered > 10


def test_a_kill_in_the_middle_of_a_part_of_a_shuffle_or_of_tidying_is_tidied_too(tmp_path):
    def doomed(step, calls, **options):
        with at_step(step, die, calls):
            put(tmp_path, range(5000), "overwrite", **{"part_size": 30_000, **options})

    put(tmp_path, OLD)
    for write, shuffle in itertools.product((8, 12), (False, True)):
        assert status_of(start(lambda w=write, s=shuffle: doomed(w, {"write"}, shuffle=s))) == -signal.SIGKILL
        assert any(name.endswith(".scratch" if shuffle else ".arrow") for name in strays(tmp_path))
        assert status_of(start(doomed, 1, {"unlink"})) == -signal.SIGKILL
        assert stored(tmp_path) == OLD
    put(tmp_path, NEW, "overwrite")
    assert not strays(tmp_path)


@pytest.mark.parametrize("mode", STATES)
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_full_disk_or_an_interrupt_at_any_step_leaves_the_old_rows_or_the_new(tmp_path, mode, error):
    def fail():
        raise error.with_traceback(None)

    before, after = STATES[mode]
    calls = {"open", "write", "flush", "fsync", "replace", "mkdir"}
    for step, folder in folders(tmp_path, mode):
        try:
            with at_step(step, fail, calls) as reached:
                put(folder, NEW, mode, part_size=100)
        except (OSError, KeyboardInterrupt):
            state = stored(folder)
            assert state in (before, after)
            assert not strays(folder) if state else not folder.exists()
        else:
            assert stored(folder) == after
        if not reached:
            break
    assert step > 20


@pytest.mark.parametrize("room", [0, 700, 100_000], ids=["for nothing", "for parts but no manifest", "for a little"])
def test_a_disk_that_stays_full_leaves_the_old_rows_and_nothing_else(tmp_path, room):
    def cramped():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        for mode in ("append", "overwrite"):
            with pytest.raises(OSError, match="too large"):
                put(tmp_path, range(20 if room == 700 else 20_000), mode, part_size=16 if room == 700 else 1 << 20)

    put(tmp_path, OLD)
    assert status_of(start(cramped)) == 0
    assert stored(tmp_path) == OLD
    assert not strays(tmp_path)


def test_processes_that_append_at_once_lose_no_row(tmp_path):
    def append(writer):
        for turn in range(15):
            put(tmp_path / "ds", range(writer * 1000 + turn * 3, writer * 1000 + turn * 3 + 3), "append")

    put(tmp_path / "warm", OLD)
    assert [status_of(child) for child in [start(append, writer) for writer in range(4)]] == [0] * 4
    rows = stored(tmp_path / "ds")
    for writer in range(4):
        assert [row % 1000 for row in rows if row // 1000 == writer] == list(range(45))
    assert not strays(tmp_path / "ds")


def meanwhile(other):
    """Rows, after many of which another write runs."""
    yield from range(100, 3100)
    other()
    yield 3100


@pytest.mark.parametrize(("mode", "first"), [("append", OLD + NEW), ("overwrite", NEW)])
def test_an_append_follows_a_write_that_ends_during_it_which_spares_its_parts(tmp_path, mode, first):
    put(tmp_path, OLD)
    put(tmp_path, meanwhile(lambda: put(tmp_path, NEW, mode)), "append", part_size=8000)
    assert stored(tmp_path) == [*first, *range(100, 3101)]


@pytest.mark.parametrize(("mode", "kept"), [("append", OLD + NEW), ("overwrite", NEW)])
def test_an_overwrite_does_not_replace_rows_that_it_never_saw(tmp_path, mode, kept):
    put(tmp_path, OLD)
    with pytest.raises(FileExistsError, match="another writer"):
        put(tmp_path, meanwhile(lambda: put(tmp_path, NEW, mode)), "overwrite", part_size=8000)
    assert stored(tmp_path) == kept
    assert not strays(tmp_path)


def test_an_append_is_refused_if_the_keys_change_during_it(tmp_path):
    put(tmp_path, OLD)
    with pytest.raises(bw.SchemaError, match=r'"row" is float64.* but int64'):
        put(tmp_path, meanwhile(lambda: put(tmp_path, [0.5], "overwrite")), "append", part_size=8000)
    assert stored(tmp_path) == [0.5]


def test_parts_that_vanish_during_a_write_are_not_published(tmp_path):
    with pytest.raises(bw.FormatError, match=r"part-00000.*removed"):
        put(tmp_path, meanwhile(lambda: min(tmp_path.glob("part-*")).unlink()), part_size=8000)
    assert not list(tmp_path.iterdir())


def test_an_open_loader_and_its_pickle_keep_their_rows(tmp_path):
    ds = put(tmp_path, range(9))
    loader = bw.Loader(ds, 1, num_workers=0)
    batches = iter(loader)
    first = next(batches)
    put(tmp_path, NEW, "append")
    assert pickle.loads(pickle.dumps(ds))[:]["row"].tolist() == list(range(9))
    put(tmp_path, NEW, "overwrite")
    assert flat(rows_of([first, *batches])) == flat(rows_of(loader)) == list(range(9))


@pytest.mark.parametrize("read", [lambda folder: bw.open(folder)[:]["row"].tolist(), stored], ids=["open", "verify"])
def test_a_reader_that_races_an_overwrite_sees_the_old_rows_or_the_new(tmp_path, read):
    seen = []
    for step, folder in folders(tmp_path, "overwrite"):
        with at_step(step, lambda at=folder: put(at, NEW, "overwrite"), {"stat", "open", "read", "fstat"}) as reached:
            seen.append(read(folder))
        if not reached:
            break
    assert {tuple(rows) for rows in seen} == {tuple(OLD), tuple(NEW)}


def test_no_file_is_removed_for_looking_like_ours(tmp_path):
    folder, outside = tmp_path / "ds", tmp_path / "outside.txt"
    put(folder, OLD)
    others = [folder / name for name in ("part-00000-abc.arrow", "notes.txt", ".hidden")]
    for path in (*others, outside):
        path.write_text("mine")
    (folder / ".write-def").write_text("../outside.txt\nnotes.txt\nmanifest.json\n")
    linked = folder / Manifest.read(folder).parts[0].file
    linked.unlink()
    linked.symlink_to(outside)
    put(folder, NEW, "overwrite")
    assert strays(folder) == {path.name for path in others}
    assert all(path.read_text() == "mine" for path in (*others, outside))


def test_parts_that_have_lost_their_manifest_are_not_taken_for_leftovers(tmp_path):
    put(tmp_path, OLD)
    (tmp_path / "manifest.json").unlink()
    parts = set(tmp_path.iterdir())
    with pytest.raises(FileExistsError, match="part-00000"):
        put(tmp_path, NEW, "overwrite")
    assert set(tmp_path.iterdir()) == parts


def test_a_file_system_without_locks_works_with_a_warning(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", refuse)
    put(tmp_path, OLD)
    with pytest.warns(UserWarning, match="no file locks"):
        put(tmp_path, meanwhile(lambda: put(tmp_path, NEW, "append")), "append", part_size=8000)
    assert stored(tmp_path) == [*OLD, *NEW, *range(100, 3101)]
