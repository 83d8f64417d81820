import hashlib
import json
import pickle
import threading
import time

import numpy as np
import pytest
import torch

import batchwire as bw
from tests.helpers import encoded, flat, pack, photo, rows_of


def counting(rows, start=0):
    return ({"row": row} for row in range(start, start + rows))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("workers", [0, 1, 4])
def test_order_is_kept_across_workers_blocks_and_parts(tmp_path, workers):
    ds = pack(tmp_path, counting(9000), part_size=3000 * 8, num_workers=workers)
    assert len(list(tmp_path.glob("part-*.arrow"))) == 3
    assert ds[:]["row"].tolist() == list(range(9000))
    shuffled = list(bw.Loader(ds, 700, shuffle=True, return_index=True))
    assert rows_of(shuffled) == rows_of(shuffled, "index")


@pytest.mark.parametrize("form", [np.asarray, lambda pixels: encoded(pixels, "PNG")], ids=["arrays", "small files"])
def test_images_are_encoded_in_parallel_and_input_is_read_only_a_little_ahead(tmp_path, monkeypatch, form):
    encode, threads, done, ahead = bw.fields.Image.encode, set(), [], []

    def slow_encode(self, captured, *arguments):
        threads.add(threading.get_ident())
        time.sleep(0.005 * len(captured))
        done.extend([None] * len(captured))
        return encode(self, captured, *arguments)

    def endless_looking():
        for made in range(100):
            ahead.append(made - len(done))
            yield {"image": form(np.full((1024, 1024), made, np.uint8))}

    monkeypatch.setattr(bw.fields.Image, "encode", slow_encode)
    ds = pack(tmp_path, endless_looking(), {"image": bw.fields.Image(mode="L")}, num_workers=2)
    assert [int(row["image"][0, 0, 0]) for row in ds] == list(range(100))
    assert len(threads) == 2
    assert max(ahead) <= 10


def test_a_generator_may_reuse_its_buffers_and_files(tmp_path):
    def reusing():
        array, path = np.zeros((4, 4), np.uint8), tmp_path / "frame.png"
        for value in range(50):
            array[:] = value
            path.write_bytes(encoded(array, "PNG"))
            yield {"array": array, "image": array, "file": path}

    rows = pack(tmp_path / "ds", reusing(), {"image": bw.fields.Image()})[:]
    for leaf in rows.values():
        assert leaf.flatten(1)[:, 0].tolist() == list(range(50))


def test_a_stream_or_its_function_is_refused_with_what_to_give(tmp_path):
    def samples():
        yield {"x": 1}

    for given in (samples, bw.stream(samples)):
        with pytest.raises(TypeError, match="what a generator function returns"):
            bw.write(tmp_path / "a", given)
    assert len(bw.write(tmp_path / "a", samples(), progress=False)) == 1


def test_the_progress_bar_counts_samples(tmp_path, capsys):
    bw.write(tmp_path, list(counting(7)))
    assert "7/7" in capsys.readouterr().err


def test_the_manifest_has_each_parts_rows_and_checksum(tmp_path):
    pack(tmp_path, counting(5000), part_size=20_000)
    parts = json.loads((tmp_path / "manifest.json").read_text())["parts"]
    assert sum(part["rows"] for part in parts) == 5000
    assert sorted(contents(tmp_path)) == ["manifest.json", *(part["file"] for part in parts)]
    assert all(part["sha256"] == hashlib.sha256(contents(tmp_path)[part["file"]]).hexdigest() for part in parts)


def test_an_index_error_inside_a_dataset_is_not_taken_for_its_end(tmp_path):
    class Faulty:
        def __len__(self):
            return 5

        def __getitem__(self, row):
            return {"x": [1, 2, 3][row]}

    with pytest.raises(bw.SchemaError, match=r"sample 3 .*IndexError") as caught:
        pack(tmp_path, Faulty())
    assert isinstance(caught.value.__cause__, IndexError)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failed_write_leaves_nothing_and_harms_nothing(tmp_path, error):
    def failing():
        yield from counting(20000)
        raise error

    raised = bw.SchemaError if error is RuntimeError else error
    with pytest.raises(raised):
        pack(tmp_path / "new" / "ds", failing(), part_size=20_000)
    assert not list(tmp_path.iterdir())

    pack(tmp_path, counting(3))
    before = contents(tmp_path)
    with pytest.raises(raised):
        pack(tmp_path, failing(), mode="overwrite", part_size=20_000)
    assert contents(tmp_path) == before


def test_create_refuses_a_dataset_even_one_that_appears_meanwhile(tmp_path):
    def racing():
        yield from counting(2)
        pack(tmp_path, counting(3, start=10))

    for samples in (racing(), counting(1)):
        with pytest.raises(FileExistsError, match='mode="overwrite"'):
            pack(tmp_path, samples)
        assert bw.open(tmp_path)[:]["row"].tolist() == [10, 11, 12]
        assert len(contents(tmp_path)) == 2


@pytest.mark.parametrize("name", ["thesis.txt", "manifest.json"])
def test_a_folder_of_other_files_is_never_written_to(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises((FileExistsError, bw.FormatError)):
        pack(tmp_path, counting(3), mode="overwrite")
    assert contents(tmp_path) == {name: b"{}"}


def test_overwrite_replaces_only_our_files_and_an_open_reader_keeps_its_rows(tmp_path):
    old = pack(tmp_path, counting(3))
    (tmp_path / "notes.txt").write_text("mine")
    pack(tmp_path, counting(2, start=10), mode="overwrite")
    assert len(contents(tmp_path)) == 3
    assert contents(tmp_path)["notes.txt"] == b"mine"
    assert flat(rows_of(bw.Loader(tmp_path))) == [10, 11]
    assert flat(rows_of(bw.Loader(old))) == [0, 1, 2]
    with pytest.raises(bw.FormatError, match="overwritten"):
        pickle.loads(pickle.dumps(old))


def test_a_dataset_can_be_repacked_onto_itself(tmp_path):
    ds = pack(tmp_path, [{"image": photo(100, 200), "y": torch.ones(2)}], {"image": bw.fields.Image()})
    smaller = pack(tmp_path, ds, {"image": bw.fields.Image(max_side=50)}, mode="overwrite")
    assert smaller[0]["image"].shape == (3, 25, 50)
    assert smaller[0]["y"].tolist() == [1, 1]
