"""The tensor cores that fp8lab knows, and the GPUs that have them."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass, replace

from ..numerics.arrays import check_choice
from ..numerics.formats import FP32


@dataclass(frozen=True)
class TensorCore:
    """One step of an FP8 instruction adds `products` exact products to the accumulator.

    With E the largest exponent among them all, each term is cut toward zero to a multiple of
    `2 ** (E - fraction_bits)`; the exact sum of these is cut to `sum_bits` fraction bits.
    Products are not normalised: their exponent is the sum of their operands', and zeros take no
    part. `recorded_on` names the GPU whose recorded outputs confirm the model, if any do.

    adds: "together" is as above. With "afterwards", a step sums its products from zero, and a
        float32 addition follows. "cdna3" is AMD's arithmetic, which `steps.cdna3` describes.
    half_products, half_fraction_bits: the same numbers for the fp16 and bf16 instructions.
    block_scales: whether an instruction applies the scales of MX and NVFP4 operands.
    target: the architecture for which `simulate()` takes a kernel to be compiled.
    """

    name: str
    products: int
    fraction_bits: int
    sum_bits: int
    recorded_on: str | None = None
    adds: str = "together"
    half_products: int = 16
    half_fraction_bits: int = 25
    block_scales: bool = False
    target: str = "sm_90"

    def __post_init__(self) -> None:
        most = {"products": 64, "fraction_bits": 26, "sum_bits": 23}
        for name, top in (most | {"half_products": 64, "half_fraction_bits": 26}).items():
            if not 1 <= getattr(self, name) <= top:
                raise ValueError(f"{name} must be from 1 to {top}, got {getattr(self, name)}")
        check_choice(self.adds, ("together", "afterwards", "cdna3"), "adds")

    @property
    def keeps_float32(self) -> bool:
        """Whether its sums are as wide as float32, so that a kernel need not promote them."""
        return min(self.fraction_bits, self.sum_bits) >= FP32.mantissa_bits

    @property
    def unit(self) -> float:
        """The last bit that a step keeps, as a share of its largest term."""
        return 2.0 ** -min(self.fraction_bits, self.sum_bits)

    @property
    def half(self) -> TensorCore:
        """Its instruction for fp16 and bf16."""
        return replace(
            self,
            products=self.half_products,
            fraction_bits=self.half_fraction_bits,
            sum_bits=FP32.mantissa_bits,
            adds="together" if self.adds == "afterwards" else self.adds,
        )

    @property
    def tf32(self) -> TensorCore:
        """Its instruction for tf32, whose low bits the caller has dropped."""
        return replace(self.half, products=max(self.half_products // 2, 1))


HOPPER = TensorCore("hopper", products=32, fraction_bits=13, sum_bits=13, recorded_on="H100, H200")
# It has no FP8 instruction, so kernels widen FP8 to 16 bits.
AMPERE = TensorCore(
    "ampere",
    products=8,
    fraction_bits=24,
    sum_bits=23,
    recorded_on="A100",
    half_products=8,
    half_fraction_bits=24,
    target="sm_80",
)
ADA = replace(
    AMPERE,
    name="ada",
    products=16,
    fraction_bits=13,
    sum_bits=13,
    recorded_on="Ada",
    target="sm_89",
)
# tcgen05. The mma.sync of an RTX Blackwell is described in the same way.
BLACKWELL = TensorCore(
    "blackwell", products=32, fraction_bits=25, sum_bits=23, block_scales=True, target="sm_100"
)
# The FP8 mma.sync of a B200, which compiles to fp16 instructions and a float32 addition.
BLACKWELL_MMA = replace(
    BLACKWELL, name="blackwell_mma", recorded_on="B200", adds="afterwards", block_scales=False
)
CDNA3 = TensorCore(
    "cdna3",
    products=16,
    fraction_bits=24,
    sum_bits=23,
    adds="cdna3",
    half_products=8,
    half_fraction_bits=24,
    target="gfx942",
)
MODELS = {x.name: x for x in (HOPPER, ADA, BLACKWELL, AMPERE, BLACKWELL_MMA, CDNA3)}
# For budgets alone. Ada's sums lose the most of all the models', so its budget admits the others.
ANY = replace(ADA, name="any", recorded_on=None)

_ARCHITECTURES = {
    HOPPER: ("sm_90",),
    ADA: ("sm_89",),
    AMPERE: ("sm_80", "sm_86", "sm_87"),
    BLACKWELL: ("sm_100", "sm_103", "sm_120", "sm_121"),
    CDNA3: ("gfx942",),
}


def as_model(model: TensorCore | str) -> TensorCore:
    """The core to emulate, with a warning if it is given by name and no recording confirms it."""
    if isinstance(model, TensorCore):
        return model
    if isinstance(model, str) and model in MODELS:
        if MODELS[model].recorded_on is None:
            warnings.warn(
                f"the {model!r} model follows published descriptions; no recording in fp8lab "
                f"confirms it (pass reference.{model.upper()} to use it without this warning)",
                stacklevel=3,
            )
        return MODELS[model]
    raise ValueError(f"model must be a TensorCore or one of {', '.join(MODELS)}, got {model!r}")


def as_core(core: TensorCore | str | None, default: TensorCore = HOPPER) -> TensorCore:
    """The core to budget for: a model, its name, "any", or an architecture such as "sm_89" or
    "gfx942". An architecture that has no model gets the budget that admits all of them."""
    if core is None or isinstance(core, TensorCore):
        return core or default
    if isinstance(core, str) and (core in MODELS or core == ANY.name):
        return MODELS.get(core, ANY)
    if isinstance(core, str) and (named := re.fullmatch(r"(sm_\d+)[af]?|(gfx[\da-f]+)", core)):
        architecture = named[1] or named[2]
        return next((x for x, own in _ARCHITECTURES.items() if architecture in own), ANY)
    raise ValueError(
        f"core must be a TensorCore, one of {', '.join(MODELS)}, any, or an architecture such as "
        f"sm_89 or gfx942, got {core!r}"
    )
