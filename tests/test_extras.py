import importlib
import sys
import tomllib

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize("package", ["accelerate", "gymnasium", "lightning", "transformers"])
def test_an_integration_without_its_package_names_the_extra_that_adds_it(package, monkeypatch):
    module = f"batchwire.integrations.{package}"
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, module, raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf'pip install "\.\[{package}\]"'):
        importlib.import_module(module)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras[package][0].startswith(package)
