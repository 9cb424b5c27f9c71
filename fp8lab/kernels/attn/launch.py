"""Launch a kernel of either family, with the tiles that were measured to be fastest on Hopper."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from ...reference.ops.attention.dropout import threshold
from ..device import processor_count
from .arguments import Config, Descales, Scores
from .call import Scaled, Tensors
from .plan import Plan
from .portable import kernel as portable

# For each kernel: the operands of its own rows, and those that stream past them, tile by tile.
OPERANDS = {
    "forward": (["q"], ["k", "v_for_out"]),
    "dq": (["q", "dout"], ["k", "v", "k_for_dq"]),
    "dkdv": (["k", "v"], ["q", "dout", "dout_for_dv", "q_for_dk"]),
}
_FAR = 2**30  # a window's side that hides nothing
# A wider accumulator and its unpromoted part would not fit in registers, so programs share out a
# wider head's output channels.
_MOST_CHANNELS = 128
# Pipeline stages by the bytes in one token's operand: as many as shared memory and speed allow.
_PORTABLE_STAGES = {
    "forward": {128: 3, 256: 2, 512: 1},
    "dq": {128: 2, 256: 1, 512: 1},
    "dkdv": {128: 2, 256: 2, 512: 1},
}
_TOKENS_IN_L2 = 49152  # of the heads that the Hopper kernels work through side by side


def in_place(plan: Plan, tensors: Tensors, uses: Collection[str]) -> dict[str, Scaled]:
    """The inputs that the Hopper kernels can read where they lie, as (batch, head, token, dim).
    They are codes, of the full width, with strides that TMA can follow."""
    found = {}
    for use in uses:
        x, descale = tensors.inputs[use]
        if x.itemsize == 1 and x.shape[-1] == plan.widths[0] and x.stride(-1) == 1:
            x = (x[None] if plan.shape.packed else plan.view(x)).transpose(1, 2)
            if x.data_ptr() % 16 == 0 and all(n > 0 and n % 16 == 0 for n in x.stride()[:3]):
                found[use] = Scaled(x, descale)
    # The backward reads all four or none, and none if packed: a NaN in the next sequence would
    # reach its sums.
    return {} if "dout" in uses and (len(found) < 4 or plan.shape.packed) else found


class Launcher(NamedTuple):
    plan: Plan
    tensors: Tensors
    operands: Mapping[str, Scaled]
    hopper: bool

    def launch(self, kernel: str, own_arguments: Any, lse: torch.Tensor | None) -> None:
        plan, options, config = self.plan, self.plan.options, self._config(kernel)
        rows, columns = "kq" if kernel == "dkdv" else "qk"
        offsets = {"q": self.tensors.cu_seqlens_q, "k": self.tensors.cu_seqlens_k}
        sides = [_FAR if side < 0 else side for side in (options.left, options.right)]
        heads = plan.heads(rows)
        arguments = (
            *self._descriptors(config), (self._scores(), self._descales(), own_arguments),
            offsets[rows], offsets[columns], plan.tokens(rows), plan.tokens(columns),
            plan.padded(rows), plan.padded(columns), plan.shape.sequences, heads, plan.shape.group,
            *(sides[::-1] if kernel == "dkdv" else sides), int(options.causal_align != "top_left"),
            *plan.row_strides(lse), config,
        )  # fmt: skip
        # Every FMA is spelt out, so that the bits do not vary with the compiler.
        if not self.hopper:
            shares = {"forward": config.v_width, "dq": config.width, "dkdv": max(plan.widths)}
            grid = plan.padded(rows) // config.rows, heads, -(-shares[kernel] // _MOST_CHANNELS)
            portable.kernel[grid](
                *arguments, portable.body, num_warps=config.rows // 16, num_stages=config.stages,
                enable_fp_fusion=False,
            )  # fmt: skip
            return
        from .hopper import kernel as hopper

        jobs = plan.padded(rows, config.rows) // config.rows
        most = max(_TOKENS_IN_L2 * plan.shape.sequences // plan.padded(columns), 1)
        together = next(n for n in range(min(most, heads), 0, -1) if heads % n == 0)
        stats = hopper.descriptor(own_arguments.query_stats, 1, 64) if kernel == "dkdv" else None
        counter = self.tensors.first.new_zeros(1, dtype=torch.int32)
        hopper.kernel[min(jobs * heads, processor_count(plan.device)),](
            *arguments, hopper.body, stats, counter, jobs, together, num_warps=4,
            maxnreg=512 // (config.rows // 64 + 1) // 8 * 8, enable_fp_fusion=False,
        )  # fmt: skip

    def _config(self, kernel: str) -> Config:
        plan, scheme, (width, v_width) = self.plan, self.plan.scheme, self.plan.widths
        rows, columns = getattr(scheme, f"{kernel}_tile")
        size = max(128, width, v_width) * (2 if plan.wide else 1)
        stages = _PORTABLE_STAGES[kernel][size]
        if self.hopper:  # three warpgroups wherever the sums of one fit in 160 registers
            rows = 192 if kernel == "forward" else 128
            stages = 3 if (kernel, width) == ("dq", 128) else 4
        elif kernel != "dkdv":
            columns = min(columns, 64) if size == 512 else columns  # or one stage would not fit
        elif size > 128:
            rows = 128 if size == 256 and not plan.wide else rows
            columns = min(columns, 64) if scheme.p_backward.kind == "strip" else columns
        masks = [self.hopper or side >= 0 for side in (plan.options.left, plan.options.right)]
        before, after = masks[::-1] if kernel == "dkdv" else (masks[0], True)
        channels = min(width, _MOST_CHANNELS), min(v_width, _MOST_CHANNELS)
        return Config(
            kernel, scheme, rows, columns, width, v_width, *channels, stages, before, after
        )

    def _descriptors(self, config: Config) -> list[Any]:
        """The kernel's first six arguments."""
        rows, columns, make = config.rows, config.columns, _portable_descriptor
        if self.hopper:  # each warpgroup has tiles of its own, and dK/dV takes 64 queries a step
            from .hopper.kernel import descriptor as make

            rows, columns = 64, 64 if config.kernel == "dkdv" else columns

        def tiles(use: str, tokens: int) -> Any:
            x, of_v = self.operands[use].data, use[0] in "vd"
            if "_for_" in use:
                return make(x, config.v_channels if of_v else config.channels, tokens)
            return make(x, tokens, x.shape[-1])

        own, streamed = OPERANDS[config.kernel]
        found = [tiles(use, rows) for use in own] + [None] * (2 - len(own))
        return found + [tiles(use, columns) for use in streamed] + [None] * (4 - len(streamed))

    def _descales(self) -> Descales:
        found: dict[str, Any] = {use: x.descale for use, x in self.operands.items()}
        pairs = {use: (x, int(x.numel() > 1)) for use, x in found.items()}
        return Descales(*map(pairs.get, Descales._fields))

    def _scores(self) -> Scores:
        shape, options, slopes = self.plan.shape, self.plan.options, self.tensors.alibi_slopes
        if slopes is not None:
            slopes = slopes.float().expand(shape.sequences, shape.heads).contiguous()
        return Scores(
            options.softmax_scale, options.softcap or None, slopes, self.tensors.dropout_seed,
            threshold(options.dropout_p), 1 / (1 - options.dropout_p),
        )  # fmt: skip


def _portable_descriptor(x: torch.Tensor, rows: int, columns: int) -> Any:
    return TensorDescriptor.from_tensor(x, [rows, columns])
