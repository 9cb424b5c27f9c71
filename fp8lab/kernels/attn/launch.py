"""Launch a kernel of either family, with the tiles that were measured to be fastest on Hopper."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from ...reference.ops.attention.dropout import threshold
from ...reference.ops.attention.options import padded_shape
from ..device import processor_count
from ..launching import launch
from .arguments import Bias, Config, DbiasArguments, Descales, RowArguments, Scores
from .call import Scaled, Tensors
from .entry import compiled_by
from .jobs import Chunk, window_sides
from .mask_bits import Bits, packed_bits
from .masks import Mask, list_tiles, new_mask
from .plan import Plan
from .portable import kernel as portable
from .portable.dbias import dbias_tile

# For each kernel: the operands of its own rows, and those that stream past them, tile by tile.
# The backward's all leave the stats of each query for "dkdv", down to "stats", which does no more.
OPERANDS = {
    "forward": (["q"], ["k", "v_for_out"]),
    "dq": (["dout", "q"], ["k", "v", "k_for_dq"]),
    "delta": (["dout", "q"], ["k", "v"]),  # from P and dP
    "amax": (["dout", "q"], ["k", "v"]),  # of P and dS
    "stats": (["dout"], []),
    "dkdv": (["k", "v"], ["q", "dout", "dout_for_dv", "q_for_dk"]),
    "dbias": (["dout", "q"], ["k", "v"]),
    "stored_dq": ([], ["k_for_dq"]),  # from the dS that "dkdv" has stored
}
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
_lists_kernel = compiled_by(triton.jit, "tiles_of")


def in_place(plan: Plan, tensors: Tensors, uses: Collection[str]) -> dict[str, Scaled]:
    """The inputs that the Hopper kernels can read where they lie, as (batch, head, token, dim).
    They are codes, of the full width, with strides that TMA can follow."""
    if plan.wide or plan.options.softcap or tensors.alibi_slopes is not None:
        return {}  # these two features need descales that are positive, as the copies' are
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
    offsets: torch.Tensor | None  # as in `Scores`
    hopper: bool
    bits: list[Bits]  # the mask once it is packed: by query, and for the backward by key

    def launch(self, kernel: str, own: Any, chunk: Chunk | None = None) -> None:
        """`own` has the arguments of this kernel alone."""
        plan = self.plan
        config = self._hopper_config(kernel) if self.hopper else self._portable_config(kernel)
        rows, columns = "kq" if kernel == "dkdv" else "qk"
        heads, sequences = plan.heads(rows), plan.shape.sequences
        scores = self._scores(config)
        if scores.mask:  # a job of dK and dV meets the masks of all its group's heads
            met = plan.shape.heads // heads if scores.mask.words.shape[1] > 1 else 1
            launch(
                _lists_kernel, scores.mask.lists.shape[1::-1], *[None] * 6, (scores, None, met),
                *self._sizes(config, None), list_tiles, num_warps=1,
            )  # fmt: skip
        arguments = (
            *self._descriptors(config, own), (scores, self._descales(), own),
            *self._sizes(config, getattr(own, "lse", None)),
        )  # fmt: skip
        jobs = plan.padded(rows, config.rows if self.hopper else 128) // config.rows
        # Every FMA is spelt out, so that the bits do not vary with the compiler.
        if not self.hopper:
            written = {"forward": config.v_width, "dq": config.width, "dkdv": max(plan.widths)}
            grid = jobs, heads, -(-written.get(kernel, 1) // _MOST_CHANNELS)
            launch(
                portable.kernel, grid, *arguments, portable.body, num_warps=config.rows // 16,
                num_stages=config.stages, enable_fp_fusion=False,
            )  # fmt: skip
            return
        from .hopper import kernel as hopper

        if chunk:
            jobs, heads = jobs // sequences * chunk.sequences, chunk.heads
        most = max(_TOKENS_IN_L2 * sequences // plan.padded(columns), 1)
        together = next(n for n in range(min(most, heads), 0, -1) if heads % n == 0)
        stats = hopper.descriptor(own.query_stats, 1, 64) if kernel == "dkdv" else None
        counter = self.tensors.first.new_zeros(1, dtype=torch.int32)
        launch(
            hopper.kernel, (min(jobs * heads, processor_count(plan.device)),), *arguments,
            hopper.body, stats, counter, jobs, together, *chunk or (), num_warps=4,
            maxnreg=512 // (config.rows // 64 + 1) // 8 * 8, enable_fp_fusion=False,
        )  # fmt: skip

    def launch_dbias(self, dbias: torch.Tensor, rows: RowArguments) -> None:
        """After the kernels that leave the queries' stats."""
        sizes = padded_shape(dbias.shape)
        config = replace(
            self._portable_config("dbias"), rows=64, columns=64, summed=tuple(n == 1 for n in sizes)
        )
        own = DbiasArguments(dbias, sizes[1:], rows.query_stats, rows.tile_stats)
        launch(
            portable.kernel, (sizes[0] * sizes[1], *(-(-n // 64) for n in sizes[2:])),
            *self._descriptors(config, own), (self._scores(config), self._descales(), own),
            *self._sizes(config, None), dbias_tile, num_stages=1, enable_fp_fusion=False,
        )  # fmt: skip

    def _sizes(self, config: Config, lse: torch.Tensor | None) -> tuple[Any, ...]:
        """The arguments of `entry` from `row_offsets` to `CONFIG`."""
        plan, by_keys = self.plan, config.kernel == "dkdv"
        rows, columns = "kq" if by_keys else "qk"
        offsets = {"q": self.tensors.cu_seqlens_q, "k": self.tensors.cu_seqlens_k}
        return (
            offsets[rows], offsets[columns], plan.tokens(rows), plan.tokens(columns),
            plan.padded(rows), plan.padded(columns), plan.shape.sequences, plan.heads(rows),
            plan.shape.group, *window_sides(plan.options)[:: -1 if by_keys else 1],
            int(plan.options.causal_align != "top_left"), *plan.row_strides(lse), config,
        )  # fmt: skip

    def _portable_config(self, kernel: str) -> Config:
        plan, scheme = self.plan, self.plan.scheme
        like = kernel if kernel in _PORTABLE_STAGES else "dq"
        rows, columns = getattr(scheme, f"{like}_tile")
        size = max(128, *plan.widths) * (2 if plan.wide else 1)
        if kernel != "dkdv":
            columns = min(columns, 64) if size == 512 else columns  # or one stage would not fit
        elif size > 128:
            rows = 128 if size == 256 and scheme.ds_for_dk.kind != "tile" else rows
            columns = min(columns, 64) if scheme.p_backward.kind == "strip" else columns
        masks = [side >= 0 for side in (plan.options.left, plan.options.right)]
        before, after = masks[::-1] if kernel == "dkdv" else (masks[0], True)
        parts = int(not before), 2 + after
        if self.tensors.mask is not None or self.tensors.bias is not None:
            before, after, parts = True, True, (1, 2)
        # A bias passes through shared memory too.
        stages = 1 if size > 128 and self.tensors.bias is not None else _PORTABLE_STAGES[like][size]
        channels = [min(width, _MOST_CHANNELS) for width in plan.widths]
        return Config(
            kernel, scheme, rows, columns, *plan.widths, channels[0], channels[1],
            stages, before, after, scheme.promotes, *parts,
        )  # fmt: skip

    def _hopper_config(self, kernel: str) -> Config:
        """There are three warpgroups wherever the sums of one fit in 160 registers."""
        scheme, (width, _), wide = self.plan.scheme, self.plan.widths, self.plan.wide
        rows, columns, stages = 128, 128, 4
        if kernel == "forward":
            rows = 192
        elif kernel == "stored_dq":
            rows, columns, stages = 192, 64, 8
        elif kernel == "dkdv":
            columns = scheme.dkdv_tile[1]
        elif kernel == "dq":
            columns = 64 if wide else scheme.dq_tile[1]
            stages = 3 if width == 128 and (columns == 128 or wide) else 4
        if wide and kernel != "dq":
            stages = 2 if width == 128 else 4
        # In bf16, the tensor core's own sums are about as good as float32's.
        promotes = scheme.promotes and not wide
        return Config(
            kernel, scheme, rows, columns, width, width, width, width, stages, True, True, promotes
        )  # fmt: skip

    def _descriptors(self, config: Config, own_arguments: Any) -> list[Any]:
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
        found += [tiles(use, columns) for use in streamed]
        if config.kernel == "stored_dq":  # a tile for each warpgroup, as pairs of codes
            found += [make(own_arguments.stored.words.view(torch.int16), 64, 32)] * 3
        return found + [None] * (6 - len(found))

    def _descales(self) -> Descales:
        found: dict[str, Any] = {use: x.descale for use, x in self.operands.items()}
        pairs = {use: (x, int(x.numel() > 1)) for use, x in found.items()}
        return Descales(*map(pairs.get, Descales._fields))

    def _scores(self, config: Config) -> Scores:
        options, slopes = self.plan.options, self.tensors.alibi_slopes
        return Scores(
            options.softmax_scale, options.softcap or None,
            None if slopes is None else (slopes.contiguous(), slopes.numel()),
            self.tensors.dropout_seed, threshold(options.dropout_p), 1 / (1 - options.dropout_p),
            self.offsets, self.tensors.sinks, *self._mask_and_bias(config),
        )  # fmt: skip

    def _mask_and_bias(self, config: Config) -> tuple[Mask | None, Bias | None]:
        """With no mask, the tiles that are skipped are those which the bias hides."""
        plan, by_keys = self.plan, config.kernel == "dkdv"
        rows, columns = "kq" if by_keys else "qk"
        given = [
            x[(None,) * (4 - x.ndim)]
            for x in (self.tensors.mask, self.tensors.bias)
            if x is not None
        ]
        if not given:
            return None, None
        if not self.bits:
            self.bits.extend(packed_bits(given[0], transposed=config.kernel != "forward"))
        jobs = plan.padded(rows, config.rows) // config.rows * (config.kernel != "dbias")
        tiles = -(-plan.tokens(columns) // config.columns)
        mask = new_mask(self.bits[by_keys], plan.heads(rows), jobs, tiles)
        if self.tensors.bias is None:
            return mask, None
        bias = given[-1].mT if by_keys else given[-1]
        strides = tuple(step * (n > 1) for n, step in zip(bias.shape, bias.stride(), strict=True))
        return mask, Bias(bias, strides, *(n if n > 1 else 2**30 for n in bias.shape[2:]))


def _portable_descriptor(x: torch.Tensor, rows: int, columns: int) -> Any:
    return TensorDescriptor.from_tensor(x, [rows, columns])
