"""`capture`: record the attention calls of a torch model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path
from typing import Any

from ..interop import files
from ..interop.arrays import in_own_dtype, need_torch
from ..interop.files.saved import kind_of
from ..reference import recipe_costs
from ..reference.numerics.arrays import on_host
from ..vis.text import printable
from .calls import Call, from_sdpa
from .costs import LayerCosts

FORMAT = "fp8lab-capture"
_FIELDS = ("q", "k", "v", "dout", "unsupported")
_ARRAYS = ("mask", "bias", "sinks", "dropout_mask")


class Capture(Mapping[str, Call]):
    """Attention calls in their order, each named after its module. A module's second call gets
    "#2" after that name."""

    def __init__(self, calls: Mapping[str, Call] | None = None) -> None:
        self._calls = dict(calls or {})

    def __getitem__(self, name: str) -> Call:
        return self._calls[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._calls)

    def __len__(self) -> int:
        return len(self._calls)

    def __repr__(self) -> str:
        lines = [printable(f"{name}: {call}") for name, call in self.items()]
        noun = "call" if len(self) == 1 else "calls"
        return "\n".join([f"Capture of {len(self)} attention {noun}", *lines])

    def record(self, name: str, q: Any, k: Any, v: Any, out: Any, **options: Any) -> None:
        """Add a call that `capture` cannot see, such as flash-attention's. Its torch tensors are
        laid out as `reference.attention` takes them with these `options`."""
        plain = {key: _copied(key, x) for key, x in options.items()}
        call = Call(in_own_dtype(q, "q"), in_own_dtype(k, "k"), in_own_dtype(v, "v"), None, plain)
        call.follow(out)  # to record its dout
        self._add(name, call)

    def costs(self, recipes: Any = None) -> LayerCosts:
        """The error that each FP8 recipe would cause in each call, as a table and a plot."""
        skipped = {name: call.unsupported for name, call in self.items() if call.unsupported}
        if len(skipped) == len(self):
            reasons = "; ".join(dict.fromkeys(skipped.values())) or "there are none"
            raise ValueError(f"none of the calls can be given to the reference: {reasons}")
        costs = {}
        for name, call in self.items():
            if name not in skipped:
                try:
                    tensors = call.q, call.k, call.v, call.dout
                    costs[name] = recipe_costs(*tensors, recipes=recipes, **call.options)
                except ValueError as error:
                    raise ValueError(f"{name}: {error}") from None
        return LayerCosts(costs, skipped)

    def save(self, path: str | PathLike[str]) -> None:
        """Write safetensors with entries such as "NAME.q". A file that exists is overwritten only
        if it is a capture."""
        if Path(path).suffix != ".safetensors":
            raise ValueError(f"path must end in .safetensors, got {str(path)!r}")
        entries = {
            f"{name}.{key}": x
            for name, call in self.items()
            for key, x in ({key: getattr(call, key) for key in _FIELDS} | call.options).items()
            if x is not None
        }
        files.save(Path(path).expanduser(), entries, FORMAT)

    @classmethod
    def load(cls, path: str | PathLike[str], *, max_bytes: int = files.MAX_BYTES) -> Capture:
        """Read a file that `save` wrote. This needs no torch."""
        entries = files.load(path, max_bytes=max_bytes)
        if kind_of(Path(path).expanduser()) != FORMAT:
            raise ValueError(f"path must be a file from Capture.save, got {str(path)!r}")
        grouped: dict[str, dict[str, Any]] = {}
        for entry, x in entries.items():
            name, _, key = entry.rpartition(".")
            grouped.setdefault(name, {})[key] = tuple(x) if key == "window" else x
        return cls(
            {
                name: Call(**{key: found.pop(key, None) for key in _FIELDS}, options=found)
                for name, found in grouped.items()
            }
        )

    def _add(self, name: str, call: Call) -> None:
        names = (name, *(f"{name}#{n}" for n in range(2, len(self) + 2)))
        self._calls[next(free for free in names if free not in self._calls)] = call


def _copied(option: str, x: Any) -> Any:
    """Masks, biases and sinks stay arrays. Offsets and the like become lists."""
    if not hasattr(x, "dtype"):
        return x
    if option not in _ARRAYS:
        return on_host(x).tolist()
    return in_own_dtype(x, option) if hasattr(x, "detach") else on_host(x).copy()


@contextmanager
def capture(model: Any = None, *, layers: str | Sequence[str] | None = None) -> Iterator[Capture]:
    """Record q, k and v of each call of torch's `scaled_dot_product_attention` inside this block,
    and dout when a backward pass reaches it. The model's results do not change. Hugging Face's
    attention with sinks, which torch's cannot do, is recorded too if `model` is given.

    `model` gives the calls their names. `layers` keeps only those that match one of its patterns,
    such as "*.12.*".
    """
    need_torch("fp8lab.capture")
    from .watching import watch

    patterns = [layers] if isinstance(layers, str) else layers
    if patterns is not None and not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"layers must be names or patterns, such as '*.12.*', got {layers!r}")
    calls = Capture()
    seen: dict[str, None] = {}  # the layers' names, in order

    def record(out: Any, *arguments: Any, **keywords: Any) -> None:
        name = (module_stack and module_stack[-1]) or "attention"  # the innermost module
        seen[name] = None
        if patterns is None or any(fnmatchcase(name, pattern) for pattern in patterns):
            calls._add(name, from_sdpa(out, *arguments, **keywords))

    with watch(model, record) as module_stack:
        yield calls
    unmatched = [p for p in patterns or () if not any(fnmatchcase(name, p) for name in seen)]
    if seen and (unmatched or not calls):
        raise ValueError(f"layers must match some of {', '.join(seen)}, got {unmatched}")
    if not calls:
        raise RuntimeError(
            "nothing in the block called torch's scaled_dot_product_attention. Load a Hugging Face "
            "model with attn_implementation='sdpa', give nn.MultiheadAttention need_weights=False, "
            "or hand other kernels' tensors to the capture's record()"
        )
