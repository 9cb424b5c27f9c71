"""Write a pytest file that runs one case."""

from __future__ import annotations

import re
import sys
import zlib
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from ...reference.contract.operation import Operation
from .case import Case

_TEMPLATE = '''"""A case on which fp8lab's sweep found a fault. Run it with pytest."""

import sys
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from math import inf
from operator import attrgetter

import pytest

from fp8lab import Case, simulate
from fp8lab.reference import Format, InputCast, Recipe, Rounding, TensorCore

{paths}CASE = Case(
{case})


def kernel():
{kernel}


def test_case():
    with {context}():
        CASE.check(kernel())
'''


def write_reproducer(case: Case, impl: Any, folder: Path) -> tuple[Path, bool]:
    """The file, and whether it can import the kernel and the operation. Its name is a hash of its
    text, and a file that is there already is left as it is."""
    paths: list[str] = []
    values = {field.name: repr(getattr(case, field.name)) for field in fields(case)}
    operation = values["operation"] = _source_of(case.operation, paths) or ""
    source = _source_of(impl, paths)
    body = f"return {source}"
    if not operation:
        values["operation"] = "None"
        body = 'pytest.fail("put your Operation into CASE, and return your kernel here")'
    elif source is None:
        body = 'pytest.fail("return your kernel here: sweep could not import it by name")'
    triton = sys.modules.get("triton")
    simulated = triton and getattr(triton.JITFunction, "fp8lab_needs_no_gpu", False)
    text = _TEMPLATE.format(
        paths="".join(f"sys.path.insert(0, {path!r})\n" for path in dict.fromkeys(paths)),
        case="".join(f"    {name}={value},\n" for name, value in values.items()),
        kernel=f"    {body}",
        context="simulate" if simulated else "nullcontext",
    )
    name = re.sub(r"\W+", "_", case.reference.name, flags=re.ASCII)
    path = folder / f"test_{name}_{zlib.crc32(text.encode()):08x}.py"
    folder.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.write_text(text, encoding="utf-8")
    return path, bool(source and operation)


def _source_of(x: Any, paths: list[str]) -> str | None:
    """An expression for `x`, and in `paths` the folders that its imports need."""
    if isinstance(x, partial):
        parts = [_source_of(part, paths) for part in (x.func, *x.args)]
        values = {name: _source_of(value, paths) for name, value in x.keywords.items()}
        if None in (*parts, *values.values()):
            return None
        return f"partial({', '.join([*map(str, parts), *(f'{k}={v}' for k, v in values.items())])})"
    if not callable(x):
        if isinstance(x, tuple | list):
            return repr(x) if all(_source_of(item, paths) for item in x) else None
        plain = x is None or isinstance(x, bool | int | float | str)
        return repr(x) if plain or type(x).__name__ in ("Recipe", "Format") else None
    name, module = getattr(x, "__qualname__", "<"), sys.modules.get(getattr(x, "__module__", ""))
    if isinstance(x, Operation):
        name, module = _home_of(x)
    file = getattr(module, "__file__", None)
    # Importing a script again would run its sweep again.
    if "<" in name or not module or not file or module.__name__ == "__main__":
        return None
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is not x:
        return None
    depth = module.__name__.count(".") + (Path(file).name == "__init__.py")
    paths += [str(Path(file).resolve().parents[depth])] * (not module.__name__.startswith("fp8lab"))
    return f"attrgetter({name!r})(import_module({module.__name__!r}))"


def _home_of(operation: Operation) -> tuple[str, Any]:
    """An instance does not know where it was defined, so look for it, beside its `exact` first."""
    for module in (sys.modules.get(operation.exact.__module__), *list(sys.modules.values())):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if value is operation and getattr(module, "__name__", "") != "__main__":
                return name, module
    return "<", None
