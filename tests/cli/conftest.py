from pathlib import Path
from typing import NamedTuple

import pytest

from batchwire.cli import main
from tests.helpers import encoded, photo


class Outcome(NamedTuple):
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and checks its exit code and that it printed nothing but text."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        capsys.readouterr()
        found = main(list(map(str, arguments)))
        outcome = Outcome(*capsys.readouterr())
        assert found == code, outcome
        assert "--progress" in arguments or "".join(outcome).replace("\n", "").isprintable()
        return outcome

    return run


@pytest.fixture
def fails(cli):
    """Returns the one line that a failing command prints."""

    def run(*arguments, code=1):
        out, err = cli(*arguments, code=code)
        assert (out, err.count("\n")) == ("", 1), err
        return err

    return run


@pytest.fixture
def folder(cli):
    for row in range(6):
        path = Path("photos", ("cat", "dog")[row // 3], f"{row}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(photo(60, 80 + row, row)))
    return Path("photos")
