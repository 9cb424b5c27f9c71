"""List the steps of a reference, and run it with one of them changed."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..reference.contract.sites import SourceLine

_ARITHMETIC = {"add": "addition", "sub": "subtraction", "mul": "multiplication", "div": "division"}
# The steps that a kernel may leave out, each with the positions of the operands that it may keep.
_OPTIONAL = {
    **dict.fromkeys(("add", "mul", "maximum", "minimum"), (0, 1)),
    "where": (1, 2),
    **dict.fromkeys(
        """sub div clamp clamp_min clamp_max masked_fill tril triu relu abs neg tanh sigmoid silu
        gelu sqrt pow round floor ceil""".split(),  # noqa: SIM905
        (0,),
    ),
}
_CONFUSED = {
    "ceil": (torch.round, torch.floor),
    "floor": (torch.round, torch.ceil),
    "round": (torch.floor, torch.ceil, torch.trunc),
    "exp": (torch.exp2,),
    "exp2": (torch.exp,),
    "log": (torch.log2,),
    "log2": (torch.log,),
    "rsqrt": (torch.sqrt,),
    "mul": (torch.div,),
    "div": (torch.mul,),
    "add": (torch.sub,),
    "sub": (torch.add,),
}
_COMPARISONS = {"lt": torch.le, "le": torch.lt, "gt": torch.ge, "ge": torch.gt}
_WITH_CONSTANTS = (*_ARITHMETIC, "rsub", "clamp", "clamp_min", "clamp_max", "pow")
_RECENT = 2  # how many of the values before a step may be mistaken for its operand


@dataclass(frozen=True)
class Step:
    """All the times that one line applies an operator in one form. `constants` has its numbers by
    position, and tells apart the operators of one name on a line."""

    line: SourceLine
    name: str
    constants: tuple[tuple[int, float], ...]

    @property
    def words(self) -> str:
        numbers = ", ".join(f"{x:.6g}" for _, x in self.constants)
        return _ARITHMETIC.get(self.name, self.name) + (f" ({numbers})" if numbers else "")


def _step(name: str, line: SourceLine, args: list[Any]) -> Step:
    """Comparisons count up through loops, so their numbers do not set them apart."""
    numbers = enumerate(args if name in _WITH_CONSTANTS else ())
    return Step(line, name, tuple((i, x) for i, x in numbers if type(x) in (int, float)))


@dataclass
class Listing:
    """An `Edit` that changes nothing, and counts the steps."""

    steps: Counter[Step] = field(default_factory=Counter)

    def __call__(self, name: str, line: SourceLine, op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        is_float = isinstance(result, Tensor) and result.is_floating_point()
        if name in _COMPARISONS or (is_float and not torch._C._current_autograd_node()):
            self.steps[_step(name, line, args)] += 1
        return result


@dataclass(frozen=True)
class Change:
    """An `Edit` of one step. `instead` takes the operator, its arguments, and the float values that
    were computed last. It gives what to carry on with."""

    step: Step
    instead: Callable[[Callable[..., Any], list[Any], list[Tensor]], Any]
    _recent: deque[Tensor] = field(default_factory=lambda: deque(maxlen=_RECENT + 1))

    def __call__(self, name: str, line: SourceLine, op: Any, args: Any, kwargs: Any) -> Any:
        if name != self.step.name or _step(name, line, args) != self.step:
            result = op(*args, **kwargs)
        else:
            before = [x.clone() if isinstance(x, Tensor) else x for x in args]  # if it is in place
            result = op(*args, **kwargs)
            other = self.instead(lambda *x: op(*x, **kwargs), before, list(self._recent))
            result.copy_(torch.as_tensor(other))
        if isinstance(result, Tensor) and result.is_floating_point():
            self._recent.append(result)
        return result


def changes(step: Step) -> Iterator[tuple[str, str, Change]]:
    """Each change to try, with the kind of fault and what the kernel would be doing."""
    at = f"at {step.line}"
    for kept in _OPTIONAL.get(step.name, ()):
        if kept not in dict(step.constants):
            keep = Change(step, lambda op, args, recent, kept=kept: args[kept])  # type: ignore[misc]
            yield "missing_step", f"leaves out the reference's {step.words} {at}", keep
    others = _CONFUSED.get(step.name, ())
    for other in (_COMPARISONS[step.name],) if step.name in _COMPARISONS else others:
        swap = Change(step, lambda op, args, recent, other=other: other(*args))  # type: ignore[misc]
        words = f"has {_ARITHMETIC.get(other.__name__, other.__name__)}"
        yield "wrong_step", f"{words} where the reference has {step.words}, {at}", swap


def with_other_operands(step: Step) -> Iterator[tuple[str, Change]]:
    """The step with an earlier value in the place of its constant, as after a slip of the pen."""
    for position, constant in step.constants if step.name in _ARITHMETIC else ():
        for back in range(1, _RECENT + 1):

            def instead(op: Any, args: Any, recent: Any, at: int = position, n: int = back) -> Any:
                return getattr(torch, step.name)(*args[:at], recent[-n], *args[at + 1 :])

            which = "its other operand" if back == 1 else "the value from one step before"
            words = f"uses {which} in the place of {constant:.6g}, in the reference's"
            yield f"{words} {_ARITHMETIC[step.name]} at {step.line}", Change(step, instead)


def with_constant(step: Step, position: int, value: float) -> Change:
    return Change(step, lambda op, args, recent: op(*args[:position], value, *args[position + 1 :]))
