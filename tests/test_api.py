"""Everything in `frozen/public-api.txt` is kept for good. To add to it: python -m tests.test_api"""

import dataclasses
import enum
import importlib
import inspect
import re

import batchwire as bw
from batchwire.cli.parser import make_parser
from tests.helpers import ROOT, numbers

PINNED = ROOT / "tests" / "frozen" / "public-api.txt"
MODULES = [
    "batchwire",
    "batchwire.fields",
    "batchwire.stages",
    *(f"batchwire.integrations.{name}" for name in ("accelerate", "gymnasium", "lightning")),
    "batchwire.ffcv",
    *(f"batchwire.ffcv.{name}" for name in ("loader", "writer", "fields", "fields.decoders", "transforms", "pipeline")),
]
CONSTRUCTORS_ONLY = ("batchwire.fields", "batchwire.stages", "batchwire.ffcv.fields", "batchwire.ffcv.transforms")


def arguments(function):
    own = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in own.parameters.values()]
    return re.sub(r"(?<=\()self(, )?", "", str(inspect.Signature(bare)))


def members(name, cls):
    names = {member for base in cls.__mro__ if base.__module__.startswith("batchwire") for member in vars(base)}
    names |= {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for member in sorted(member for member in names if not member.startswith("_")):
        value = getattr(cls, member, None)
        yield f"{name}.{member}{arguments(value) if inspect.isroutine(value) else ''}"


def described():
    seen = {}
    for module in map(importlib.import_module, MODULES):
        for own in module.__all__:
            name, value = f"{module.__name__}.{own}", getattr(module, own)
            assert value.__doc__, name
            if seen.setdefault(value, name) != name:
                yield f"{name} = {seen[value]}"
            elif inspect.ismodule(value):
                yield name
            elif inspect.isclass(value) and issubclass(value, Exception):
                yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
            elif isinstance(value, enum.EnumType):
                yield f"{name}: {', '.join(value.__members__)}"
            else:
                yield name + arguments(value)
                if inspect.isclass(value) and not name.startswith(CONSTRUCTORS_ONLY):
                    yield from members(name, value)
    loader = bw.Loader(numbers(1))
    for name, result in {"dataset": loader.dataset, "loader.plan": loader.plan, "stats": loader.stats()}.items():
        yield from members(name, type(result))
    (commands,) = (action for action in make_parser()._actions if action.dest == "command")
    for name, command in commands.choices.items():
        yield f"batchwire {name} {' '.join(flag for action in command._actions for flag in action.option_strings)}"


def test_the_public_names_signatures_and_flags_are_the_pinned_ones():
    assert list(described()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in described()))
