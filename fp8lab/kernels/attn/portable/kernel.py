"""What every kernel does first: find the one job of this program."""

import triton
import triton.language as tl

from ..entry import compiled_by
from ..jobs import Sizes, job_at
from ..padding import sequence_at, span
from .dkdv import dkdv_job
from .dq import dq_job
from .forward import forward_job

kernel = compiled_by(triton.jit, "portable")


@triton.jit
def body(
    own: tl.tuple,
    streamed: tl.tuple,
    sizes: Sizes,
    arguments: tl.tuple,
    _: tl.tuple,
    CONFIG: tl.constexpr,
) -> None:
    row = tl.program_id(0) * CONFIG.rows
    if CONFIG.kernel != "dkdv":  # under a causal mask, the longest jobs start first
        row = sizes.rows.padded - CONFIG.rows - row
    sequence = sequence_at(sizes.rows, sizes.sequences, row)
    _first, length, start = span(sizes.rows, sequence)
    if (row >= start) & (row < start + length):
        job = job_at(sizes, tl.program_id(1), sequence, row - start)
        if CONFIG.kernel == "forward":
            forward_job(own + streamed, job, sizes, arguments, CONFIG)
        elif CONFIG.kernel != "dkdv":
            dq_job(own + streamed, job, sizes, arguments, CONFIG)
        else:
            dkdv_job(own + streamed, job, sizes, arguments, CONFIG)
