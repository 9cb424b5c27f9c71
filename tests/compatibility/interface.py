"""Describe the public interface of the fp8lab that is imported, as plain data.

The result maps a dotted name to what it is. `record.py` stores this for the release, and
`test_interface.py` compares today's with that. Nothing here uses a private module of fp8lab.
"""

import argparse
import dataclasses
import inspect
from importlib import import_module
from unittest import mock

import numpy as np

import fp8lab
from fp8lab import cli, pytest_plugin, reference

MODULES = ("fp8lab", "fp8lab.reference", "fp8lab.kernels", "fp8lab.kernels.fbgemm")
OTHER_CLASSES = (("fp8lab.check", "SweepReport"), ("fp8lab.sim", "SimulationError"))
SPECIAL_METHODS = (
    "__array__",
    "__bool__",
    "__getitem__",
    "__iter__",
    "__len__",
    "__rich__",
    "_repr_html_",
)


def describe(capture_file):
    """`capture_file` is any saved capture: some classes are reached only through one."""
    names = [(module, name) for module in MODULES for name in import_module(module).__all__]
    interface = {}
    for module, name in [*names, *OTHER_CLASSES]:
        value = getattr(import_module(module), name)
        interface[f"{module}.{name}"] = _describe_value(value)
        if inspect.isclass(value):
            interface |= _members(f"{module}.{name}", value)
    for name, instance in _instances(capture_file).items():
        attributes = {f"{name}.{key}": {} for key in vars(instance) if not key.startswith("_")}
        interface |= attributes | _members(name, type(instance))
    return interface | _commands(_top_parser()) | _pytest_options()


def parameters(function):
    """Each parameter as it would be written, such as "causal=False", under its kind."""
    by_kind = {}
    for parameter in inspect.signature(function).parameters.values():
        written = parameter.name
        if parameter.default is not parameter.empty:
            written += f"={_written(parameter.default)}"
        by_kind.setdefault(parameter.kind.name.lower(), []).append(written)
    return by_kind


def _written(default):
    """A format or a recipe goes by its name, as its class may gain fields."""
    if dataclasses.is_dataclass(default) and hasattr(default, "name"):
        return f"<{type(default).__name__} {default.name}>"
    return repr(default)


def _describe_value(value):
    if inspect.ismodule(value):
        return {}
    if not callable(value):
        return {"types": [cls.__name__ for cls in type(value).__mro__[:-1]]}
    if not inspect.isclass(value):
        return {"parameters": parameters(value)}
    # isinstance() and `except` rely on these.
    bases = [
        base.__name__
        for base in value.__mro__[1:-1]
        if not _is_ours(base) or base.__name__ in fp8lab.__all__
    ]
    if issubclass(value, Exception | fp8lab.Report):  # only fp8lab constructs these
        return {"types": bases}
    return {"types": bases, "parameters": parameters(value)}


def _is_ours(cls):
    return cls.__module__.startswith("fp8lab")


def _members(prefix, cls):
    """Methods, properties and fields. Of those from other libraries, only the special ones."""
    members = {f"{prefix}.{name}": {} for name in SPECIAL_METHODS if hasattr(cls, name)}
    for base in filter(_is_ours, cls.__mro__):
        for name in [*vars(base), *inspect.get_annotations(base)]:
            if not name.startswith("_"):
                member = getattr(cls, name, None)
                is_method = inspect.isfunction(member) or inspect.ismethod(member)
                members[f"{prefix}.{name}"] = _describe_value(member) if is_method else {}
    return members


def _instances(capture_file):
    """Objects that users are handed but cannot import, or whose attributes `__init__` sets."""
    calls = fp8lab.Capture.load(capture_file)
    return {
        "fp8lab.reference.Expected": reference.Expected(np.ones(2)),
        "compare().tensors[name]": fp8lab.compare([1.0], [1.0]).tensors["out"],
        "vis_tensors()": fp8lab.vis_tensors(np.ones(2), max_tensors=0),
        "Capture()[name]": next(iter(calls.values())),
        "Capture().costs()": calls.costs("fp8lab"),
    }


def _top_parser():
    """The parser that the command builds, caught as it is about to parse."""
    with mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    ) as parse_args:
        try:
            cli.main([])
        except SystemExit:
            return parse_args.call_args.args[0]


def _commands(parser):
    flags, required, positional = {}, [], 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                flags |= _commands(command)
            continue
        names = action.option_strings
        if not names:
            positional += 1
            names = [f"argument {positional}"]
        if action.required:
            required.append(names[0])
        about = {"nargs": action.nargs, "default": str(action.default)}
        if action.choices:
            about["choices"] = list(action.choices)
        flags |= {f"{parser.prog} {name}": about for name in names}
    return {f"{parser.prog} (the command)": {"required": required}} | flags


def _pytest_options():
    parser = mock.Mock()
    pytest_plugin.pytest_addoption(parser)
    calls = [*parser.getgroup().addoption.call_args_list, *parser.addini.call_args_list]
    return {f"pytest {call.args[0]}": {} for call in calls}
