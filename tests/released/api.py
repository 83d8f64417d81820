"""Describes the public API in lines of text, and finds what a later description breaks of an earlier one.

A line is a name, a `name(arguments)`, or a `name: fact; fact`. Lines, optional arguments and facts may be added.
"""

import argparse
import ast
import dataclasses
import enum
import importlib
import inspect
import itertools
import pkgutil
import re
from typing import NamedTuple

SPECIAL_METHODS = {"__getitem__", "__iter__", "__len__"}
FLAG_VALUES = ["0", "1", "16", "100", "0.5", "64M", "500MB", "0,-5", "a/b", "a=ragged", '{"anon": true}']


def describe_value(name, value, with_members=True):
    if inspect.ismodule(value):
        yield name
    elif isinstance(value, enum.EnumType):
        yield _facts(name, (f"{member.name} is {member.value}" for member in value))
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield _facts(name, (f"derives from {base.__name__}" for base in value.__mro__[1:-2]))
    else:
        yield name + _arguments(value)
        if inspect.isclass(value) and with_members:
            yield from describe_members(name, value)


def describe_members(name, cls):
    package = cls.__module__.split(".")[0]
    ours = [base for base in cls.__mro__ if base.__module__.split(".")[0] == package]
    if foreign := [base for base in cls.__mro__ if base not in ours and base.__module__ not in ("builtins", "abc")]:
        yield _facts(name, [f"derives from {foreign[0].__name__}"])
    members = {member for base in ours for member in vars(base)}
    members |= {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for member in sorted(member for member in members if member in SPECIAL_METHODS or not member.startswith("_")):
        value, declared = getattr(cls, member, None), inspect.getattr_static(cls, member, None)
        if inspect.isroutine(value) and callable(value):
            yield f"{name}.{member}" + ("" if member in SPECIAL_METHODS else _arguments(value))
            if isinstance(declared, classmethod | staticmethod):
                yield _facts(f"{name}.{member}", ["is called on the class"])
        else:
            settable = isinstance(declared, property) and declared.fset is not None
            yield _facts(f"{name}.{member}", ["is an attribute", *(["can be set"] if settable else [])])


def describe_paths(package, public):
    """The modules of a package, with the classes that each defines, of those whose names are in `public`."""
    for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        classes = inspect.getmembers(importlib.import_module(found.name), inspect.isclass)
        if names := [name for name, cls in classes if cls.__module__ == found.name and name in public]:
            yield _facts(found.name, (f"has {name}" for name in names))


def describe_parser(name, parser):
    required = [(action.option_strings or ["an argument"])[-1] for action in parser._actions if action.required]
    yield _facts(name, [f"requires {', '.join(required) or 'nothing'}"])
    places = itertools.count(1)
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from describe_parser(f"{name} {command}", inner)
            continue
        for flag in action.option_strings or [f"argument {next(places)}"]:
            yield _facts(f"{name} {flag}", _flag_facts(action))


def _flag_facts(action):
    yield f"takes {1 if action.nargs is None else action.nargs}"
    yield f"defaults to {action.default!r}"
    if action.const is not None:
        yield f"sets {action.const!r}"
    if isinstance(action, argparse._AppendAction):
        yield "repeats"
    yield from (f"may be {choice}" for choice in action.choices or ())
    for text in FLAG_VALUES if action.type else ():
        try:
            yield f"reads {text} as {action.type(text)!r}"
        except (argparse.ArgumentTypeError, ValueError):
            continue


def _facts(name, facts):
    return f"{name}: {'; '.join(facts)}"


def _arguments(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature([parameter for parameter in parameters if parameter.name != "self"]))
    return re.sub(r"<([\w.]+): \w+>", r"\1", text)  # An enum's member, as Python would read it.


class Argument(NamedTuple):
    position: int | None
    by_name: bool
    default: str | None


def _parse_arguments(text):
    """The named arguments, and the names of `*args` and `**kwargs` where there are such."""
    parsed = ast.parse(f"def function{text}: ...").body[0].args
    positional = parsed.posonlyargs + parsed.args
    defaults = [None] * (len(positional) - len(parsed.defaults)) + parsed.defaults + parsed.kw_defaults
    named = {
        argument.arg: Argument(
            place if argument in positional else None,
            argument not in parsed.posonlyargs,
            default and ast.unparse(default),
        )
        for place, (argument, default) in enumerate(zip(positional + parsed.kwonlyargs, defaults, strict=True))
    }
    return named, parsed.vararg and parsed.vararg.arg, parsed.kwarg and parsed.kwarg.arg


def _argument_breaks(released, current):
    (before, had_args, had_kwargs), (after, has_args, has_kwargs) = map(_parse_arguments, (released, current))
    for name, old in before.items():
        new = after.get(name)
        if new is None:
            yield f"{name} is gone"
        elif old.position not in (None, new.position):
            yield f"{name} is not at position {old.position}"
        elif old.by_name and not new.by_name:
            yield f"{name} cannot be given by name"
        elif old.default not in (None, new.default):
            yield f"{name} does not default to {old.default}"
    for name, new in after.items():
        is_new = name not in before
        if is_new and new.default is None:
            yield f"{name} is new and has no default"
        elif had_args and new.position is not None and (is_new or before[name].position is None):
            yield f"{name} takes a value from *{had_args}"
        elif is_new and had_kwargs not in (None, "unknown"):  # What goes into **unknown is refused.
            yield f"{name} takes a value from **{had_kwargs}"
    if had_args and not has_args:
        yield f"*{had_args} is gone"
    if had_kwargs and not has_kwargs:
        yield f"**{had_kwargs} is gone"


def _parse(lines):
    """The facts and the arguments, each by name."""
    facts, arguments = {}, {}
    for line in lines:
        name, rest = re.fullmatch(r"([^(:]+)(.*)", line).groups()
        facts.setdefault(name, [])
        if rest.startswith("("):
            arguments[name] = rest
        elif rest:
            facts[name] += rest.removeprefix(": ").split("; ")
    return facts, arguments


def breaks(released, current):
    """A message for each way in which a program that was written against `released` could fail on `current`."""
    (old_facts, old_arguments), (facts, arguments) = _parse(released), _parse(current)
    found = []
    for name in old_facts:
        if name not in facts:
            found.append(f"{name} is gone")
            continue
        found += [f'{name}: "{fact}" is not true' for fact in old_facts[name] if fact not in facts[name]]
        if name in old_arguments and name not in arguments:
            found.append(f"{name} cannot be called")
        elif name in old_arguments:
            found += [f"{name}: {fault}" for fault in _argument_breaks(old_arguments[name], arguments[name])]
    return found
