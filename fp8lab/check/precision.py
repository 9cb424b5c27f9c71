"""The `precision` argument: the narrowest format that a kernel may round to."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ..diff.precision import PlainArrays, at_precision
from ..reference.contract.expected import Expected
from ..reference.numerics.formats import TF32, Format, as_format


def as_precision(precision: Format | str | None) -> Format | None:
    if precision is None:
        return None
    format = TF32 if precision == TF32.name else as_format(precision, "precision")
    if not format.mantissa_bits:
        raise ValueError(f"precision must be a format with a mantissa, got {format.name}")
    return format


def with_precision(
    budgets: Mapping[str, Expected], plain: Collection[str], precision: Format | None
) -> dict[str, Expected]:
    """`plain` names the tensors that were compared with plain arrays. With no `precision`, the
    report on them will say if FP8's would have passed."""
    own = {name: x for name, x in budgets.items() if name in plain and x.noise is not None}
    if precision and not own:
        raise TypeError(
            "precision must be left out, as it is for plain arrays of values, with no atol or "
            "rtol. A budget from expect() takes its precision there"
        )
    if precision:
        return {**budgets, **{name: at_precision(x, precision) for name, x in own.items()}}
    catalogue = PlainArrays(own)
    return {**budgets, **{n: x.changed(name=n, catalogue=catalogue) for n, x in own.items()}}
