import json
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

import batchwire as bw
from batchwire import stages as S
from tests.helpers import pack, photo


def tensors():
    base = torch.arange(600.0).view(10, 6, 10)
    leaves = {
        "plain": base,
        "column": base[:, 0, 0],
        "transposed": base.transpose(1, 2),
        "shared": torch.arange(3).expand(10, 3),
        "grad": base.clone().requires_grad_(),
        "next": {"half": base.bfloat16(), "done": base[:, 0] > 300},
    }
    return TensorDict(leaves, [10])


@pytest.mark.parametrize("kind", ["memory", "mapped", "lazy", "locked"])
def test_a_tensordict_gives_the_rows_that_indexing_gives(tmp_path, kind):
    data = tensors()
    source = {
        "memory": lambda: data,
        "mapped": lambda: TensorDict.load_memmap(data.detach().memmap(tmp_path).saved_path),
        "lazy": lambda: lazy_stack(data.unbind(0)),
        "locked": data.lock_,
    }[kind]()
    assert (bw.open(source)[[5, 1, -1]] == data[[5, 1, -1]]).all()
    for batch in bw.Loader(source, 4, shuffle=True, return_index=True):
        assert (batch.exclude("index") == data[batch["index"]]).all()


def test_a_tensordict_is_read_in_place_even_after_its_storage_moves():
    data = TensorDict({"x": torch.zeros(100_000)}, [100_000])
    loader = bw.Loader(data, 3)
    data.share_memory_()["x"][1] = 7
    assert loader.peek()["x"].tolist() == [0, 7, 0]


def test_data_on_disk_is_not_pickled(tmp_path):
    data = TensorDict({"x": torch.rand(1000, 100)}, [1000])
    for ds in (pack(tmp_path / "packed", data), bw.open(data.memmap(tmp_path / "mapped"))):
        pickled = pickle.dumps(bw.Loader(ds, 10))
        assert len(pickled) < 10_000
        assert torch.equal(pickle.loads(pickled).peek()["x"], data["x"][:10])


def test_a_tensordict_without_rows_is_refused():
    with pytest.raises(bw.SchemaError, match="batch size"):
        bw.open(TensorDict({"x": torch.zeros(3)}))


def test_indexing_follows_python_and_refuses_the_rest():
    ds = bw.open(TensorDict({"x": torch.arange(5)}, [5]))
    assert (ds[-1].batch_size, ds[np.int32(4)]["x"], ds[torch.tensor([4])].batch_size) == ((), 4, (1,))
    assert (ds[::-2]["x"].tolist(), ds[[]].batch_size) == ([4, 2, 0], (0,))
    for index in (5, -6, [0, 5]):
        with pytest.raises(IndexError):
            ds[index]
    for index in (1.0, [True, False], ["x"], [[0]]):
        with pytest.raises(TypeError):
            ds[index]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda manifest, part: part.unlink(), "part-.*missing"),
        (lambda manifest, part: part.write_bytes(part.read_bytes()[:-9]), "part-.*bytes"),
        (lambda manifest, part: part.write_bytes(bytes(part.stat().st_size)), "part-.*damaged"),
        (lambda manifest, part: manifest.update(version=3), "manifest.*version 3.*Upgrade"),
        (lambda manifest, part: manifest.pop("fields"), "manifest.*damaged"),
        (lambda manifest, part: manifest["parts"][0].update(rows=9), "part-.*rows"),
        (lambda manifest, part: manifest["parts"][0].update(file="../x.arrow"), "manifest.*not the name"),
        (lambda manifest, part: manifest["fields"][0].update(shape=[1000]), "part-.*columns"),
        (lambda manifest, part: manifest["fields"][0].update(shape=[-1]), "manifest.*field"),
    ],
)
def test_a_damaged_dataset_is_refused_naming_the_file(tmp_path, damage, message):
    pack(tmp_path, [{"x": np.zeros(3)}] * 4)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    damage(manifest, next(tmp_path.glob("part-*")))
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(bw.FormatError, match=message):
        bw.open(tmp_path)


def test_any_byte_of_a_part_may_be_damaged_without_a_crash(tmp_path):
    pack(
        tmp_path,
        [{"image": photo(2, 3, seed), "y": [1, 2]} for seed in range(3)],
        {"image": bw.fields.Image()},
    )
    (part,) = tmp_path.glob("part-*")
    good, refused = part.read_bytes(), 0
    for at in range(len(good)):
        part.unlink()
        part.write_bytes(good[:at] + bytes([good[at] ^ 0x55]) + good[at + 1 :])
        try:
            assert len(list(bw.open(tmp_path))) == 3
        except bw.FormatError:
            refused += 1
    assert refused > 100


def test_a_manifest_that_overstates_image_sizes_reads_nothing_outside_them(tmp_path):
    pack(tmp_path, [{"image": photo(8, 8)}], {"image": bw.fields.Image()})
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    manifest["fields"][0]["shape"] = [3, 99, 99]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(bw.FormatError, match="smaller than"):
        bw.Loader(tmp_path, stages=[S.CenterCrop(50), S.Resize((4, 4))]).peek()
