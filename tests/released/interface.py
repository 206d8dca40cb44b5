"""The public names, signatures and flags, as plain data that does not depend on where anything is defined."""

import contextlib
import dataclasses
import inspect
import io
import os
import re
import typing
from unittest import mock

import treadle
from treadle.cli.main import main

PACKAGES = (treadle, treadle.data, treadle.metrics)
PLAIN_COMMANDS = ("", "demo", "new", "pack", "runs", "report", "export")
RECIPE_COMMANDS = ("train", "check", "profile", "verify", "find-lr", "find-batch-size", "compare")
COMMANDS = (*PLAIN_COMMANDS, *RECIPE_COMMANDS)
PROTOCOLS = ("__call__", "__getitem__", "__iter__", "__len__", "__enter__", "__exit__")


def names():
    """`{name: description}`. What a function returns is under `function()`, so its class may be renamed."""
    public = {f"{package.__name__}.{name}": getattr(package, name) for package in PACKAGES for name in package.__all__}
    classes = {thing: name for name, thing in public.items() if inspect.isclass(thing)}
    found = {}

    def add_result(name, hint):
        for part in typing.get_args(hint):
            add_result(name, part)
        if _is_treadles(hint) and hint not in classes:
            add_members(name, hint)

    def add_members(name, cls):
        fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
        for field in fields:
            found[f"{name}.{field}"] = {"kind": "attribute"}
            if cls not in classes:
                add_result(f"{name}.{field}", typing.get_type_hints(cls)[field])
        for member in sorted({key for base in cls.__mro__ if _is_treadles(base) for key in vars(base)}):
            if member in PROTOCOLS:
                found[f"{name}.{member}"] = {"kind": "protocol"}
            elif not member.startswith("_") and member not in fields:
                add(f"{name}.{member}", getattr(cls, member))

    def add(name, thing):
        if inspect.isclass(thing):
            bases = [
                classes.get(base, base.__name__) for base in thing.__mro__[1:] if base in classes or _is_foreign(base)
            ]
            found[name] = {"kind": "class", "bases": bases}
            if inspect.isfunction(thing.__init__):
                found[name]["parameters"] = _parameters(thing.__init__)
            add_members(name, thing)
        elif inspect.isroutine(thing) and callable(thing):
            found[name] = {"kind": "function", "parameters": _parameters(thing)}
            add_result(f"{name}()", _returned_by(thing))
        else:
            found[name] = {"kind": "attribute"}

    for name, thing in public.items():
        add(name, thing)
    return found


def flags(command):
    """The flags that a command's help lists."""
    arguments = [command, "demo"] if command in RECIPE_COMMANDS else command.split()
    output = io.StringIO()
    with (
        mock.patch.dict(os.environ, COLUMNS="200"),
        contextlib.redirect_stdout(output),
        contextlib.suppress(SystemExit),
    ):
        main([*arguments, "--help"])
    text = re.sub(r"\x1b\[[\d;]*m", "", output.getvalue())
    first_column = re.findall(r"(?m)^[│| ] (-\S+(?: \S+)*)", text)
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(first_column))))


def _is_treadles(thing):
    return inspect.isclass(thing) and thing.__module__.partition(".")[0] == "treadle"


def _is_foreign(base):
    return not _is_treadles(base) and base not in (object, typing.Generic)


def _returned_by(function):
    hint = inspect.signature(function).return_annotation
    return inspect.unwrap(function).__globals__.get(hint) if isinstance(hint, str) else hint


def _parameters(function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return [{"name": each.name, "kind": each.kind.name, "default": _default(each.default)} for each in parameters]


def _default(value):
    if value is inspect.Parameter.empty:
        return "required"
    if dataclasses.is_dataclass(value):
        return dataclasses.asdict(value)
    return repr(value)
