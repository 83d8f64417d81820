import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import batchwire as bw
from batchwire import fields as F
from batchwire.cli import terminal, values
from tests.helpers import ROOT, numbers, pack, python

COMMANDS = ("pack", "info", "verify", "preview", "bench", "compile")
HOSTILE = "\x1b]0;title\x07\x9b2J\u202e\n"


def test_help_and_misuse_import_nothing_heavy():
    script = f"""
import sys
from batchwire.cli import main
assert [main([*command, "--help"]) for command in ([], *zip({COMMANDS}))] == [0] * 7
assert (main(["--version"]), main(["pack"])) == (0, 2)
assert not {{"torch", "numpy", "numba", "pyarrow"}} & set(sys.modules)
"""
    assert "batchwire bench train" in python("-c", script)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_in_the_manual(cli, command):
    flags = set(re.findall(r"--[a-z-]+", cli(command, "--help").out))
    assert flags <= set(re.findall(r"--[a-z-]+", (ROOT / "docs" / "cli.md").read_text()))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "COMMAND"),
        ("pack photos", "DEST"),
        ("pack photos out --max 5", "unrecognized"),
        ("pack photos out --append --overwrite", "not allowed"),
        ("pack photos out --quality 101", "from 1 to 100"),
        ("pack photos out --max-side 1000000", "--max-side"),
        ("pack photos out --part-size 0", "not a size"),
        ("pack photos out --report list.txt", "--on-error skip"),
        ("pack photos out --quality 5 --image-mode RGBA", "no alpha"),
        ("pack photos out --storage-options {}", "is for URLs"),
        ("pack photos nowhere://name:secret@host/out", "nowhere"),
        ("pack x=a.npy photos out", "every SOURCE"),
        ("info nowhere://name:secret@host/out", "nowhere"),
        ("info photos --storage-options secret", "JSON object"),
        ("info photos --cache-dir here", "URL"),
        ("info photos --field image=text", "keeps the fields"),
        ("info photos --field image", "KEY=KIND"),
        ("info photos --key [1]", "not a key"),
        ("info photos --\x1b[2J", r"\x1b[2J"),
        ("preview photos --rows 6", "outside"),
        ("preview photos -o sheet", ".png"),
        ("bench photos --seconds nan", "seconds"),
        ("bench photos --device abacus", "--device 'abacus'"),
        ("bench photos --device meta", "cannot be used"),
        ("bench photos --key label --recipe train", "no image"),
    ],
)
def test_misuse_gets_one_line_and_exit_code_2(fails, folder, arguments, words):
    message = fails(*arguments.split(), code=2)
    assert words in message
    assert "secret" not in message


@pytest.mark.parametrize("command", [command for command in COMMANDS if command != "compile"])
def test_missing_or_damaged_data_gets_one_line_and_exit_code_1(fails, command):
    dest = ["out"] * (command == "pack")
    assert "no dataset" in fails(command, HOSTILE, *dest)
    pack("cut", numbers(100))
    (part,) = Path("cut").glob("*.arrow")
    os.truncate(part, 100)
    assert part.name in fails(command, "cut", *dest)


@pytest.mark.parametrize("command", ["pack none.npy out", "preview none.npy", "bench none.npy"])
def test_data_with_no_rows_is_refused(fails, command):
    np.save("none.npy", np.zeros((0, 8, 8), np.uint8))
    assert "no samples" in fails(*command.split())


def test_sizes_have_gnu_units():
    sizes = [values.size(text) for text in ("7", "7B", "2k", "2kB", "64M", "1.5GiB", "1 TB")]
    assert sizes == [7, 7, 2048, 2000, 64 << 20, 3 << 29, 10**12]
    assert list(map(terminal.in_units, (1, 1023, 1024, 3 << 29))) == ["1 byte", "1,023 bytes", "1.0 KiB", "1.5 GiB"]


def test_verify_says_that_only_packed_datasets_have_checksums(fails, folder):
    assert "Only a packed dataset has checksums" in fails("verify", folder)


def test_an_argument_that_has_no_flag_is_shown_as_python(fails):
    Path("tokens.bin").write_bytes(bytes(40))
    assert 'batchwire.open(..., fields={"input_ids": fields.Ragged("uint16")}) in Python' in fails("info", "tokens.bin")


def test_flags_replace_python_arguments_but_not_in_a_name():
    assert terminal.one_line('"keys=\\"/keys=" is bad. Use keys=') == '"keys=\\"/keys=" is bad. Use --key'


def test_info_tells_rows_keys_and_classes(cli, folder):
    (folder / "dog").rename(folder / f"dog{HOSTILE}")
    (folder / "empty").mkdir()
    out, err = cli("info", folder)
    assert r'3: "cat", "dog\u001b]0;title' in out
    assert re.fullmatch(r'batchwire: warning: .*empty" has no images.*\n', err)

    cli("pack", folder, "train")
    assert "from 60x80 to 60x85" in cli("info", "train").out
    facts = json.loads(cli("info", "train", "--json").out)
    assert facts.pop("fingerprint") in str(bw.Loader("train", stages=[bw.stages.CenterCrop(8)]).state_dict())
    assert facts == {
        "rows": 6,
        "bytes": sum(part.stat().st_size for part in Path("train").glob("*.arrow")),
        "parts": 1,
        "keys": [
            {"key": ["image"], "kind": "image", "dtype": "uint8", "shape": [3, None, None], "settings": {}},
            {"key": ["label"], "kind": "array", "dtype": "int64", "shape": [], "settings": {}},
        ],
        "classes": ["cat", f"dog{HOSTILE}", "empty"],
    }


def test_keys_reach_the_terminal_inert(cli):
    pack("odd", [{HOSTILE: [1, 2], "text": "a"}], {HOSTILE: F.Ragged(pad_value=-1)})
    assert re.search(r'"\\u001b.*" +ragged int64 \[\?\] +padded to the longest with -1', cli("info", "odd").out)
    assert r"\u001b" in cli("bench", "odd", "--seconds", 0.01).out


def test_verify_names_each_damaged_file_and_goes_on(cli):
    for name in ("bad", "good"):
        pack(name, numbers(300), part_size=800)
    flipped, sound, lost = sorted(Path("bad").glob("*.arrow"))
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 1
    flipped.write_bytes(data)
    lost.unlink()
    out, err = cli("verify", "bad", "good", code=1)
    assert out == '"good" is intact\n'
    assert re.findall(r"^batchwire: error: .*(part-.*arrow)", err, re.MULTILINE) == [flipped.name, lost.name]
    assert sound.name not in err
    assert "Verifying" in cli("verify", "good", "--progress").err


def test_preview_writes_the_sheet_that_python_draws(cli, fails, folder):
    cli("preview", folder, "-o", "odd.png", "--rows", "4,-1", "--size", 64, "--columns", 1)
    assert np.array_equal(PIL.Image.open("odd.png"), bw.preview(folder, rows=[4, 5], size=64, columns=1))
    assert "nothing to draw" in fails("preview", folder, "--key", "label")
    assert 'nowhere/sheet.png": No such file' in fails("preview", folder, "-o", "nowhere/sheet.png")


@pytest.mark.parametrize(
    ("flags", "step"),
    [
        ((), "RandomResizedCrop + RandomHorizontalFlip + Normalize"),
        (("--recipe", "eval", "--size", 14, "--shuffle", "none", "--workers", 0), "CenterCrop + Normalize"),
        (("--recipe", "randaugment", "--shuffle", "quasi"), '"image": RandAugment'),
    ],
)
def test_bench_reports_the_rate_and_each_step(cli, folder, flags, step):
    cli("pack", folder, "train")
    out = cli("bench", "train", "--seconds", 0.2, "--batch-size", 4, *flags).out.replace(",", "")
    samples, seconds, rate = map(float, re.search(r"(\d+) samples .* in (.*) s\nrate +(\d+) samples/s", out).groups())
    assert seconds >= 0.2
    assert rate == pytest.approx(samples / seconds, rel=0.03, abs=1)
    assert step in out
    assert "The loop waited" in out


def _start(*arguments, **streams):
    return subprocess.Popen([sys.executable, "-m", "batchwire", *map(str, arguments)], cwd=ROOT, **streams)


def test_ctrl_c_ends_it_quietly_and_as_a_shell_expects(tmp_path):
    pack(tmp_path, numbers(1000))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A child would inherit an ignored signal.
    try:
        process = _start("bench", tmp_path, "--seconds", 200, "--progress", stderr=subprocess.PIPE)
    finally:
        signal.signal(signal.SIGINT, handler)
    with process:
        seen = b""
        while seen.count(b"Loading") < 2 and (more := process.stderr.read1()):
            seen += more
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()
    assert process.returncode == -signal.SIGINT
    assert rest.endswith(b"batchwire: interrupted\n")
    assert b"Traceback" not in rest


def test_a_closed_pipe_ends_it_silently():
    with _start("--version", stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141
