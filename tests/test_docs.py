"""The manual's code runs, and its reference has every public name.

A page's `python` blocks run top to bottom in an empty folder. Those that need a cluster or a program around
them are fenced `py`, and are only compiled.
"""

import importlib
import json
import os
import re
from pathlib import Path
from unittest import mock

import PIL.Image
import pytest

import batchwire as bw
from tests.helpers import ROOT, TORCHRUN, photo, python
from tests.recordings import Recording
from tests.videos import moving_frames, write_video

PAGES = ["README.md", *sorted(page.relative_to(ROOT).as_posix() for page in (ROOT / "docs").rglob("*.md"))]
PUBLIC_MODULES = [
    *["", ".fields", ".stages"],
    *(f".integrations.{name}" for name in ("accelerate", "gymnasium", "lightning", "torchrl", "transformers")),
    *[".ffcv.loader", ".ffcv.writer", ".ffcv.fields", ".ffcv.fields.decoders", ".ffcv.transforms"],
]


def blocks(page, language="python"):
    """Each block's code, after as many empty lines as give it the page's line numbers."""
    text = (ROOT / page).read_text(encoding="utf-8")
    found = re.finditer(rf"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


def run(page):
    names = {"__name__": "manual"}
    for block in blocks(page):
        exec(compile(block, ROOT / page, "exec"), names)
    return names


def image_folder():
    for row in range(6):
        path = Path("photos", "train", ("cat", "dog")[row % 2], f"{row}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(photo(120, 150 + row, row)).save(path)


def packed_photos():
    image_folder()
    bw.write("train", "photos/train", {"image": bw.fields.Image(quality=90)}, progress=False)


def recordings():
    Recording(Path("robot"), "v3.0")
    for name in ("jump", "run"):
        write_video(Path("videos", name, "0.mp4"), moving_frames(20))


# The data that a page takes for granted.
GIVEN = {
    "README.md": image_folder,
    "docs/performance.md": image_folder,
    "docs/video.md": recordings,
    "docs/loader.md": packed_photos,
    "docs/frameworks/fabric.md": packed_photos,
}
IN_TESTS_OF_THEIR_OWN = {
    "docs/fields.md",
    "docs/format.md",
    "docs/frameworks/accelerate.md",
    "docs/frameworks/transformers.md",
}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch, cache_home):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):  # Lightning sets variables.
        yield


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and page not in IN_TESTS_OF_THEIR_OWN])
def test_the_page_runs(page):
    if page in GIVEN:
        GIVEN[page]()
    run(page)


@pytest.mark.slow
def test_the_tutorial_ends_on_two_processes_with_each_picture_counted_once(tmp_path):
    run("docs/tutorial.md")
    (script,) = blocks("docs/tutorial.md", "py")
    Path("train_two.py").write_text(script, encoding="utf-8")
    (right,) = re.findall(r"(\d+) of 40 are right", python(*TORCHRUN, "train_two.py", cwd=tmp_path))
    assert int(right) >= 36


@pytest.mark.slow
def test_the_accelerate_page_runs(tmp_path):
    packed_photos()
    # In a process of its own, since an Accelerator's state is global.
    code = "".join(blocks("docs/frameworks/accelerate.md")) + "print(next(iter(loader))['image'].shape)"
    assert "[6, 3, 224, 224]" in python("-c", code, cwd=tmp_path)


@pytest.mark.slow
def test_the_transformers_page_runs(tmp_path):
    python("-c", "".join(blocks("docs/frameworks/transformers.md")), cwd=tmp_path)
    assert (tmp_path / "run" / "checkpoint-2" / "loader_state_0.pt").exists()


def test_the_fields_page_writes_every_kind_and_the_format_page_reads_it_with_pyarrow_alone(tmp_path):
    first = run("docs/fields.md")["scene"](0)
    report = """
import sys
assert not {"batchwire", "torch"} & set(sys.modules)
print(json.dumps([len(table), tokens, boxes.tolist(), meta, mask.tolist(), np.asarray(image).tolist()]))
"""
    printed = python("-c", "".join(blocks("docs/format.md")) + report, cwd=tmp_path)
    rows, tokens, boxes, meta, mask, image = json.loads(printed)
    assert (rows, tokens, boxes, meta) == (8, first["tokens"], first["boxes"], first["meta"])
    assert (mask, image) == (first["mask"].tolist(), first["image"].tolist())


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "py")])
def test_the_blocks_that_cannot_run_here_compile(page):
    for block in blocks(page, "py"):
        compile(block, ROOT / page, "exec")


@pytest.mark.parametrize("suffix", PUBLIC_MODULES)
def test_the_reference_has_every_public_name(suffix):
    text = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs" / "reference").glob("*.md"))
    listed = set(re.findall(r"^::: (\S+)$", text, re.MULTILINE))
    module = importlib.import_module(f"batchwire{suffix}")
    public = {f"{module.__name__}.{name}" for name in module.__all__} - {"batchwire.fields", "batchwire.stages"}
    assert public - listed == set()
