"""A function with its arguments, ready to be run many times."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..interop.arrays import arrays_in, copy_of
from ..reference.numerics.arrays import Array, dtype_name, on_host
from ..reference.numerics.blocks import Blocks
from ..reference.numerics.formats import DTYPE_FORMATS, Format
from ..reference.numerics.quantized import Quantized
from .controls import Controls, Edit
from .dither import Dither
from .facts import Facts, Untraceable
from .functions import WideFunctions
from .launches import Launches
from .lines import Lines
from .mode import WideOperators
from .shadows import NARROW, NARROW_DTYPES, Shadows
from .switches import Switches


def tensors_of(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """Every tensor among the arguments. Those inside one argument are numbered, as in "xs[1]"."""
    found: dict[str, Tensor] = {}
    for name, argument in arguments.items():
        for number, x in enumerate(arrays_in(argument)):
            if isinstance(x, Tensor):
                found[name if x is argument else f"{name}[{number}]"] = x
    return found


@dataclass(frozen=True)
class Result:
    """One output, on the host. `format` is None for integers. If it is quantized, `codes` has its
    codes as they were carried, and `descale` one factor for each of its `blocks`."""

    codes: Array
    format: Format | None
    descale: Array | None = None
    blocks: Blocks | None = None

    @property
    def spread_descale(self) -> Array | float:
        return 1.0 if self.descale is None or not self.blocks else self.blocks.spread(self.descale)

    @property
    def values(self) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(np.multiply(self.codes, self.spread_descale, dtype=np.float64))


def result_of(part: Any, carried: Callable[[Tensor], Tensor] = lambda x: x) -> Result:
    """`carried` gives the values that stand for a tensor."""

    def copy(x: Any) -> Array:
        return np.array(on_host(carried(x.detach()) if isinstance(x, Tensor) else x))

    if not isinstance(part, Quantized):
        values = copy(part)
        return Result(
            values, DTYPE_FORMATS.get(dtype_name(part if hasattr(part, "dtype") else values))
        )
    if isinstance(part.codes, Tensor) and part.format in NARROW_DTYPES:
        codes = copy(part.codes.view(NARROW_DTYPES[part.format]))
    else:
        codes = part.decoded()
    if isinstance(part.descale, Tensor) and part.descale.dtype in NARROW:
        part = replace(part, descale=copy(part.descale), scale_format=None)
    return Result(codes, part.format, np.array(part.descales(), np.float64), part.blocks)


@dataclass(frozen=True)
class Run:
    results: Mapping[str, Result]
    facts: Facts = field(default_factory=Facts)


@dataclass(frozen=True)
class Program:
    """`call` takes the `arguments` by name, and gives the outputs by name. Each run gets a fresh
    copy of the arguments, and the random state in `seeds`. `defaults` has what the function would
    take in the place of an argument that was left out. If `movable` is given, `run` changes only
    those arguments.

    Unless `saturates` is False, a cast to FP8 still stops at the format's largest value. One side
    often writes as a clamp what the other leaves to the cast. Floats from `torch.empty` hold
    `fill`, so that what is never written shows, and does so in every run.
    """

    call: Callable[[Mapping[str, Any]], Mapping[str, Any]]
    arguments: Mapping[str, Any]
    seeds: Mapping[torch.device, Tensor]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    movable: Collection[str] | None = None
    saturates: bool = True
    fill: float = 0.75

    @property
    def formats(self) -> set[Format]:
        """Those of the arguments."""
        tensors = tensors_of(self.arguments).values()
        packed = {x.format for x in self.arguments.values() if isinstance(x, Quantized)}
        return packed | {NARROW[x.dtype] for x in tensors if x.dtype in NARROW}

    def given(self, **changed: Any) -> Program:
        return replace(self, arguments={**self.arguments, **changed})

    def run(
        self,
        *,
        switches: Switches | None = None,
        dither: Dither | None = None,
        edit: Edit | None = None,
        change: Callable[[str, Tensor], Tensor] | None = None,
        watching: bool = False,
        most_seconds: float = math.inf,
    ) -> Run:
        """Run it with no rounding but what `switches` or `dither` add.

        `change` may give other values to each float argument, even ones that its dtype lacks.
        """
        facts, lines = Facts(most_seconds), Lines()
        shadows = Shadows(facts, lines, watching)
        controls = Controls(
            facts, lines, shadows, switches, dither, edit, self.saturates, self.fill
        )
        arguments = copy_of(dict(self.arguments))
        try:
            with torch.no_grad():
                _register(tensors_of(arguments), shadows, dither, change, self.movable)
            with seeded(self.seeds), _traced(controls):
                parts = self.call(arguments)
            if facts.stopped:
                raise Untraceable(facts.stopped)
            with torch.no_grad():
                results = {name: result_of(x, shadows.carried) for name, x in parts.items()}
        except Exception as error:
            first = str(error).strip().partition("\n")[0]
            why = f"fails when it is traced, with {type(error).__name__}: {first}"
            stopped = Untraceable(facts.stopped or (first if type(error) is Untraceable else why))
            stopped.formats = facts.formats
            raise stopped from error
        finally:
            shadows.restore_outside()
        return Run(results, facts)


def _register(
    tensors: Mapping[str, Tensor],
    shadows: Shadows,
    dither: Dither | None,
    change: Callable[[str, Tensor], Tensor] | None,
    movable: Collection[str] | None,
) -> None:
    """Where some inputs are narrow, float32 ones beside them are scales and tables: no kernel is
    expected to round what it computes from those alone."""
    tensors = {name: x for name, x in tensors.items() if type(x) in (Tensor, torch.nn.Parameter)}
    any_narrow = any(x.dtype in NARROW for x in tensors.values())
    for name, x in tensors.items():
        is_data, coded = x.dtype in NARROW or not any_narrow, x.dtype in NARROW and x.itemsize == 1
        shadows.add(x, from_inputs=is_data, coded=coded).arguments.append(name)
        if not (x.dtype in NARROW or x.dtype in (torch.float32, torch.float64)) or 0 in x.stride():
            continue
        carried = shadows.carried(x.detach())
        if change and (movable is None or name in movable):
            carried.copy_(change(name, carried.clone()))
        if dither and dither.level.at_ends and dither.level.fp8 and is_data and x.numel() > 1:
            carried.copy_(dither.rounded(carried, dither.level.fp8))


def random_state(arguments: Mapping[str, Any]) -> dict[torch.device, Tensor]:
    gpus = {x.device for x in tensors_of(arguments).values() if x.device.type == "cuda"}
    on_gpus = {device: torch.cuda.get_rng_state(device) for device in gpus}
    return {torch.device("cpu"): torch.get_rng_state()} | on_gpus


@contextmanager
def seeded(seeds: Mapping[torch.device, Tensor]) -> Iterator[None]:
    """Both sides draw the same random numbers, in every run. The user's own state is kept."""
    gpus = [device for device in seeds if device.type == "cuda"]
    with torch.random.fork_rng(gpus):
        torch.set_rng_state(seeds[torch.device("cpu")])
        for device in gpus:
            torch.cuda.set_rng_state(seeds[device], device)
        yield


def simulator() -> Any:
    """It is imported on first use, as it needs Triton."""
    from ..sim import launch

    return launch


@contextmanager
def _traced(controls: Controls) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # the real run has given them
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        for backend in (torch.backends.cuda.matmul, torch.backends.cudnn.conv):  # type: ignore[attr-defined]
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        if "torch._dynamo" in sys.modules:  # otherwise nothing has been compiled
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if "triton" in sys.modules:  # otherwise there is no Triton kernel to follow
            stack.enter_context(simulator().tracing(Launches(controls)))
        stack.enter_context(WideFunctions(controls))
        stack.enter_context(WideOperators(controls))
        yield
