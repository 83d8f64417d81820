import importlib
import re
import shlex
import sys
import tomllib

import pytest

from batchwire import extras
from tests.helpers import ROOT


@pytest.mark.parametrize("package", ["accelerate", "gymnasium", "lightning", "transformers"])
def test_an_integration_without_its_package_names_the_extra_that_adds_it(package, monkeypatch):
    module = f"batchwire.integrations.{package}"
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, module, raising=False)
    with pytest.raises(ModuleNotFoundError, match=f'the {package} extra: pip install "{package}'):
        importlib.import_module(module)


def requirements_of(extra):
    """What pyproject.toml says, with the extras that this one includes spelled out."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for requirement in declared[extra]:
        included = re.fullmatch(r"batchwire\[(\w+)\]", requirement)
        yield from requirements_of(included[1]) if included else [requirement]


@pytest.mark.parametrize("extra", ["accelerate", "gymnasium", "hdf5", "lightning", "media", "s3", "transformers"])
def test_the_advice_installs_what_the_extra_does_without_a_clone_or_an_index_that_has_batchwire(extra):
    command = extras.advice(extra).partition(": ")[2]
    assert shlex.split(command) == ["pip", "install", *requirements_of(extra)]
