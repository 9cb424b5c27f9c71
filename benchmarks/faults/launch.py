"""Run the Triton kernels on torch tensors. torch is imported on first use."""

import math

from .attention import sequences
from .edits import kernels
from .scales import block_sizes, grid_shape

_TILE, _DEPTH = 64, 128
_NO_LIMIT = 1 << 30


def _cast(x, spans):
    """Packed e4m3 codes, and their amax descales for each sequence and head."""
    import torch

    x = x.detach().flatten(0, -3).float()
    scaled, descales = x.new_zeros(x.shape), x.new_ones(len(spans), x.shape[1])
    largest = x.new_full((x.shape[1],), 448)
    for index, span in enumerate(spans):
        if span.start < span.stop:
            top = x[span].abs().amax((0, 2))
            top = torch.where(top == 0, largest, top.clamp(min=448 * 2.0**-126))
            scaled[span], descales[index] = x[span] * (largest / top)[:, None], top / largest
    return scaled.clamp(-448, 448).to(torch.float8_e4m3fn), descales


def attention(
    q, k, v, *, causal=False, softmax_scale=None, window=None, cu_seqlens_q=None,
    cu_seqlens_k=None, fault=None,
):  # fmt: skip
    """Out, in bf16, and LSE."""
    import torch

    q_spans, k_spans = (
        sequences(x, None if offsets is None else torch.as_tensor(offsets).tolist())
        for x, offsets in ((q, cu_seqlens_q), (k, cu_seqlens_k))
    )
    out = torch.empty((*q.shape[:-1], v.shape[-1]), dtype=torch.bfloat16, device=q.device)
    lse = torch.empty(q.shape[:-1], dtype=torch.float32, device=q.device)
    if not k.numel():
        out.zero_()
        lse.fill_(-math.inf)
    elif q.numel():
        codes, descales = zip(_cast(q, q_spans), _cast(k, k_spans), _cast(v, k_spans), strict=True)
        offsets = [
            torch.tensor([0, *(span.stop for span in spans)], dtype=torch.int32, device=q.device)
            for spans in (q_spans, k_spans)
        ]
        left, right = (_NO_LIMIT if side < 0 else int(side) for side in window or (-1, -1))
        (heads, dim), v_dim = q.shape[-2:], v.shape[-1]
        grid = -(-max(span.stop - span.start for span in q_spans) // _TILE), heads, len(q_spans)
        kernels(fault).attention_forward[grid](
            *codes, *descales, out, lse, *offsets,
            dim**-0.5 if softmax_scale is None else float(softmax_scale),
            heads, k.shape[-2], dim, v_dim, left, 0 if causal else right,
            TILE=_TILE, DIM=max(64, 1 << (max(dim, v_dim) - 1).bit_length()),
        )  # fmt: skip
    return {"out": out, "lse": lse.transpose(-1, -2).contiguous()}


def _operand(x):
    """Contiguous codes, and a descale for every `_DEPTH` values of each row."""
    import torch

    shape, device = tuple(x.codes.shape), x.codes.device
    sizes = block_sizes(x.block, shape)
    descale = torch.as_tensor(x.descale, device=device).float().reshape(grid_shape(x.block, shape))
    for axis, (length, size) in enumerate(zip(shape, sizes, strict=True)):
        starts = torch.arange(0, length, _DEPTH if axis == len(shape) - 1 else 1, device=device)
        descale = descale.index_select(axis, starts // size)
    return x.codes.contiguous(), descale.contiguous()


def _multiply(a, b, starts, counts, fault):
    import torch

    (*rows, depth), columns, device = a.codes.shape, b.codes.shape[-2], a.codes.device
    out = torch.empty((*rows, columns), dtype=torch.bfloat16, device=device)
    if not (depth and columns and any(counts)):
        return out.zero_()
    codes, descales = zip(_operand(a), _operand(b), strict=True)
    index = [torch.tensor(x, dtype=torch.int32, device=device) for x in (starts, counts)]
    grid = -(-max(counts) // _TILE), -(-columns // _TILE), len(counts)
    kernels(fault).grouped_matmul[grid](
        *codes, *descales, out, *index, math.prod(rows), columns, depth, TILE=_TILE, DEPTH=_DEPTH
    )
    return out


def scaled_matmul(a, b, *, fault=None):
    return _multiply(a, b, [0], [len(a.codes)], fault)


def grouped_matmul(a, b, *, group_sizes=None, valid_rows=None, fault=None):
    """Rows of padding are left unwritten."""
    counts = [int(count) for count in (valid_rows if group_sizes is None else group_sizes)]
    if group_sizes is None:
        starts = [g * a.codes.shape[1] for g in range(len(counts))]
    else:
        starts = [sum(counts[:g]) for g in range(len(counts))]
    return _multiply(a, b, starts, counts, fault)
