"""Everything in `frozen/public-api.txt` is kept for good. To add what is new to it: python -m tests.test_api"""

import argparse
import enum
import importlib
import sys

import pytest
import torch

import batchwire as bw
from batchwire.cli.parser import make_parser
from tests.helpers import ROOT, numbers
from tests.released.api import breaks, describe_members, describe_parser, describe_paths, describe_value

PINNED = ROOT / "tests" / "frozen" / "public-api.txt"
MODULES = [
    "batchwire",
    "batchwire.fields",
    "batchwire.stages",
    *(f"batchwire.integrations.{name}" for name in ("accelerate", "gymnasium", "lightning", "torchrl", "transformers")),
    "batchwire.ffcv",
    *(f"batchwire.ffcv.{name}" for name in ("loader", "writer", "fields", "fields.decoders", "transforms", "pipeline")),
]
CONSTRUCTORS_ONLY = ("batchwire.fields", "batchwire.stages", "batchwire.ffcv.fields", "batchwire.ffcv.transforms")
# Programs import from these packages' modules by the paths that FFCV has.
FFCV_PACKAGES = [f"batchwire.ffcv.{name}" for name in ("fields", "loader", "pipeline", "transforms")]
# Lines that begin so are never pinned. These members change as a framework does, or are there only to refuse a call.
UNPINNED = (
    *(f"batchwire.integrations.transformers.Trainer{rest}" for rest in "(."),
    *(f"batchwire.integrations.torchrl.ReplayBuffer.{name}" for name in ("share(", "shared:", "storage:")),
    "batchwire.ffcv.Loader.set_stages(",
)


def exported():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def described():
    first_names = {}
    for name, value in exported():
        if first_names.setdefault(value, name) != name:
            yield f"{name}: is {first_names[value]}"
        elif value is bw.Dataset:  # Its constructor is private.
            yield from describe_members(name, value)
        else:
            yield from describe_value(name, value, with_members=not name.startswith(CONSTRUCTORS_ONLY))
    public = {value.__name__ for value in first_names} | {"AllocationQuery", "Operation", "State"}
    for package in FFCV_PACKAGES:
        yield from describe_paths(importlib.import_module(package), public)
    loader, replay = bw.Loader(numbers(1)), bw.ReplayBuffer(1)
    replay.add({"x": torch.zeros(1)})
    results = {"dataset": loader.dataset, "loader.plan": loader.plan, "stats": loader.stats()}
    for name, result in {**results, "replay.transitions": replay.transitions()}.items():
        yield from describe_members(name, type(result))
    yield from describe_parser("batchwire", make_parser())


def test_no_released_name_argument_or_flag_has_gone_or_changed():
    assert breaks(PINNED.read_text().splitlines(), list(described())) == []


def test_every_public_name_has_a_docstring():
    assert [name for name, value in exported() if not value.__doc__] == []


@pytest.mark.parametrize(
    ("released", "current", "faults"),
    [
        (lambda a, b=1: 0, lambda a, b=1, c=2, *, d=3: 0, []),
        (lambda a, *, b=1: 0, lambda a=0, b=1: 0, []),
        (lambda *, a=1, b=2: 0, lambda *, b=2, a=1: 0, []),
        (lambda **unknown: 0, lambda a=1, **unknown: 0, []),
        (lambda a, b=1: 0, lambda a: 0, ["b is gone"]),
        (lambda a=1: 0, lambda b=1: 0, ["a is gone"]),
        (lambda a, b=1: 0, lambda a, c=2, b=1: 0, ["b is not at position 1"]),
        (lambda a, b=1: 0, lambda a, *, b=1: 0, ["b is not at position 1"]),
        (lambda a: 0, lambda a, /: 0, ["a cannot be given by name"]),
        (lambda a=1: 0, lambda a=True: 0, ["a does not default to 1"]),
        (lambda a=None: 0, lambda a: 0, ["a does not default to None"]),
        (lambda a: 0, lambda a, *, b: 0, ["b is new and has no default"]),
        (lambda *rest: 0, lambda a=1, *rest: 0, ["a takes a value from *rest"]),
        (lambda **extras: 0, lambda *, a=1, **extras: 0, ["a takes a value from **extras"]),
        (lambda *rest, **extras: 0, lambda: 0, ["*rest is gone", "**extras is gone"]),
    ],
)
def test_the_check_tells_a_new_argument_from_a_broken_one(released, current, faults):
    assert breaks(describe_value("f", released), describe_value("f", current)) == [f"f: {fault}" for fault in faults]


def class_with(*bases, **members):
    return type("C", bases, {"__module__": "package", **members})


def method(self):
    pass


@pytest.mark.parametrize(
    ("released", "current", "fault"),
    [
        (class_with(a=method), class_with(a=method, b=method), None),
        (class_with(_a=method), class_with(), None),
        (class_with(a=method), class_with(class_with(a=method)), None),
        (class_with(ValueError), class_with(UnicodeError, KeyError), None),
        (class_with(a=method), class_with(), "C.a is gone"),
        (class_with(__len__=method), class_with(), "C.__len__ is gone"),
        (class_with(a=method), class_with(a=property(method)), "C.a cannot be called"),
        (class_with(a=property(method)), class_with(a=method), 'C.a: "is an attribute" is not true'),
        (class_with(a=property(method, method)), class_with(a=property(method)), 'C.a: "can be set" is not true'),
        (class_with(a=classmethod(method)), class_with(a=method), 'C.a: "is called on the class" is not true'),
        (class_with(ValueError), class_with(RuntimeError), 'C: "derives from ValueError" is not true'),
        (enum.Enum("C", "A"), enum.Enum("C", "A B"), None),
        (enum.Enum("C", "A"), enum.Enum("C", "B A"), 'C: "A is 1" is not true'),
    ],
)
def test_the_check_tells_a_grown_class_from_a_broken_one(released, current, fault):
    assert breaks(describe_value("C", released), describe_value("C", current)) == ([fault] if fault else [])


def command_with(flags):
    parser = argparse.ArgumentParser()
    command = parser.add_subparsers().add_parser("run")
    for flag, options in flags.items():
        command.add_argument(flag, **options)
    return describe_parser("tool", parser)


@pytest.mark.parametrize(
    ("released", "current", "fault"),
    [
        ({"--a": {}}, {"--b": {}, "--a": {}}, None),
        ({"--a": {"choices": "x"}}, {"--a": {"choices": "xy"}}, None),
        ({"--a": {}}, {"--b": {}}, "tool run --a is gone"),
        ({"--a": {"choices": "xy"}}, {"--a": {"choices": "x"}}, '"may be y"'),
        ({"--a": {"default": 1}}, {"--a": {"default": 2}}, '"defaults to 1"'),
        ({"--a": {}}, {"--a": {"nargs": "+"}}, '"takes 1"'),
        ({"--a": {"action": "append"}}, {"--a": {}}, '"repeats"'),
        ({"--a": {"action": "store_true"}}, {"--a": {"action": "store_false", "default": False}}, '"sets True"'),
        ({"--a": {"type": int}}, {"--a": {"type": lambda text: 1024 * int(text)}}, '"reads 1 as 1"'),
        ({}, {"--a": {"required": True}}, '"requires nothing"'),
        ({"a": {}}, {"a": {}, "b": {}}, '"requires an argument"'),
    ],
)
def test_the_check_tells_a_new_flag_from_a_broken_one(released, current, fault):
    faults = breaks(command_with(released), command_with(current))
    assert fault in faults[0] if fault else not faults


if __name__ == "__main__":
    lines = [line for line in described() if not line.startswith(UNPINNED)]
    if faults := breaks(PINNED.read_text().splitlines(), lines):
        sys.exit("\n".join(faults))
    PINNED.write_text("".join(f"{line}\n" for line in lines), newline="\n")
