"""`vis_tensors`: look at tensors with no reference."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..reference.contract.expected import Expected
from ..reference.numerics.arrays import as_floats, dtype_name
from ..reference.numerics.formats import DTYPE_FORMATS
from ..reference.numerics.quantized import Quantized
from ..vis import page, text
from ..vis.usage import View, table
from . import folders
from .naming import named
from .pairing import Options, agreeing, framed
from .writing import MAX_TENSORS, check_count


@dataclass(frozen=True, repr=False)
class Gallery:
    """It prints as a table, and shows its images in a notebook. `paths` has each tensor's image."""

    text: str
    paths: Mapping[str, Path]
    _pngs: Sequence[bytes] = field(default=(), compare=False)

    def __repr__(self) -> str:
        where = {text.printable(str(path.parent)) for path in self.paths.values()}
        return self.text + "".join(f"\n\nimages: {folder}" for folder in where)

    def _repr_html_(self) -> str:
        return page.fragment(self.text, []) + "".join(map(page.image, self._pngs, self.paths))


def vis_tensors(
    tensors: Any,
    *,
    originals: Any = None,
    out_dir: str | PathLike[str] | None = None,
    cu_seqlens: Any = None,
    layout: str | None = None,
    max_tensors: int | None = MAX_TENSORS,
) -> Gallery:
    """Write an image of each tensor, and return a table of what they hold.

    `tensors` is one array or `Quantized`, a sequence of them, or a mapping by name. FP8 ones also
    show their use of the range and their descales; with their `originals`, given in the same way,
    what was clipped and flushed too. `cu_seqlens` and `layout` name the axes, as in `compare`.
    Tensors with NaN or Inf are drawn first, up to `max_tensors`. `out_dir` defaults to a folder in
    `fp8lab-report/`.
    """
    options = Options(None, None, cu_seqlens, layout)
    given = named(tensors, None, "tensors")
    before = {} if originals is None else named(originals, list(given), "originals")
    if len(given) == 1 and not isinstance(originals, Mapping):
        before = dict(zip(given, before.values(), strict=False))
    views = views_of(given, before, lambda name: options)
    return gallery(
        views,
        folders.default("tensors") if out_dir is None else Path(out_dir).expanduser(),
        max_tensors,
    )


def views_of(
    tensors: Mapping[str, Any], originals: Mapping[str, Any], options: Callable[[str], Options]
) -> list[View]:
    if not tensors:
        raise ValueError("tensors must hold one or more arrays, got none")
    views = [_view(name, x, originals.get(name), options(name)) for name, x in tensors.items()]
    cast = [view.name for view in views if view.quantized]
    if unused := [name for name in originals if name not in cast]:
        raise ValueError(f"originals must be of the FP8 tensors {cast}, got {unused}")
    return views


def gallery(views: Sequence[View], folder: Path, max_tensors: int | None) -> Gallery:
    from ..vis.tensors import tensor_picture

    check_count(max_tensors, "max_tensors")
    filled = [view for view in views if view.frame.exact.size]
    filled.sort(key=lambda v: (bool(np.isfinite(v.frame.exact).all()), v.frame.exact.size == 1))
    drawn = filled[:max_tensors]
    names = folders.file_names([view.name for view in drawn], ".png")
    folders.check_free(folder, names)
    pngs = [tensor_picture(view).png() for view in drawn]
    for name, png in zip(names, pngs, strict=True):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(png)
    words = table(views)
    if len(filled) > len(drawn):
        words += f"\n\n{len(filled) - len(drawn)} more are drawn with a larger max_tensors"
    paths = {view.name: folder / name for view, name in zip(drawn, names, strict=True)}
    return Gallery(words, paths, pngs)


def _view(name: str, x: Any, original: Any, options: Options) -> View:
    if isinstance(x, Expected):
        return View(name, agreeing(name, x, options), "fp64")
    x = x if hasattr(x, "dtype") or isinstance(x, Quantized) else np.asarray(x)
    format = x.format if isinstance(x, Quantized) else DTYPE_FORMATS.get(dtype_name(x))
    if format and format.bits <= 8 and format.signed and not isinstance(x, Quantized):
        x = Quantized(x, 1.0, format)
    quantized = x.to_numpy() if isinstance(x, Quantized) else None
    argument = f"tensors[{name!r}]"
    values = (
        quantized.dequantize(np.float64) if quantized else as_floats(x, argument, integers=True)
    )
    if quantized and quantized.cu_seqlens and options.cu_seqlens is None:
        frame = Expected(values, segments=quantized.cu_seqlens)
    else:
        try:
            frame = framed(name, values, options)
        except ValueError as error:
            raise ValueError(str(error).replace("expected[", "tensors[", 1)) from None
    if original is not None:
        original = as_floats(original, f"originals[{name!r}]", integers=True).astype(np.float64)
        if original.shape != values.shape:
            raise ValueError(
                f"originals[{name!r}] must have shape {values.shape}, got {original.shape}"
            )
    return View(name, frame, format.name if format else dtype_name(x), quantized, original)
