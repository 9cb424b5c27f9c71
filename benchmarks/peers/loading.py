"""Load single files of vLLM and SGLang, which do not import without a GPU and many packages.

The file runs unedited. What it imports from its own package is answered as on an H100.
"""

import builtins
import logging
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
import triton
import triton.language as tl


class Unused:
    """Stands for whatever the kernels that are checked here do not need. It is false."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args, **kwargs):
        is_decorator = len(args) == 1 and callable(args[0]) and not kwargs
        return args[0] if is_decorator else self

    def __bool__(self):
        return False

    def __or__(self, other):
        return self

    __ror__ = __or__


class Platform(Unused):
    is_cuda = is_cuda_alike = has_device_capability = staticmethod(lambda *_: True)
    fp8_dtype = staticmethod(lambda: torch.float8_e4m3fn)


ANSWERS = {
    "tl": tl,
    "triton": triton,
    "current_platform": Platform(),
    "is_cuda": lambda: True,
    "is_hip": lambda: False,
    "use_tensor_descriptor": lambda *_: False,
    "current_arch": lambda: SimpleNamespace(
        props=torch.cuda.get_device_properties(0), is_sm=lambda *release: release in ((9,), (9, 0))
    ),
    "init_logger": logging.getLogger,
    "get_device_name_as_file_name": lambda: "none",
    "get_fp8_min_max": lambda: (-448.0, 448.0),
    "get_max_shared_memory_bytes": lambda *_: 232_448,
    "unpack_aux_tensors": lambda *_: (None, 0, 0, 0),
    "RCP_LN2": 1.4426950408889634,
}


class _Answers(Unused):
    def __getattr__(self, name):
        return ANSWERS[name] if name in ANSWERS else super().__getattr__(name)


@cache
def load(name):
    package, *parts = name.split(".")
    path = Path(find_spec(package).submodule_search_locations[0], *parts).with_suffix(".py")

    def importing(module, *args, **kwargs):
        own = module.partition(".")[0] == package
        return _Answers() if own else builtins.__import__(module, *args, **kwargs)

    module = ModuleType("builtins")  # dataclasses look their module up by name
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": importing}
    module.__file__ = str(path)
    exec(compile(path.read_text("utf-8"), path, "exec"), vars(module))
    return module
