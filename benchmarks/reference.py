"""The numpy reference's speed on one thread: casts beside ml_dtypes, and the tensor-core model."""

import os
import timeit
import tracemalloc
from functools import partial

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import ml_dtypes
import numpy as np

from fp8lab.reference import encode, tensor_core_dot


def seconds(run):
    return min(timeit.repeat(run, number=1, repeat=5))


def main():
    rng = np.random.default_rng(0)
    x = rng.standard_normal(1 << 24, np.float32)
    for name, dtype in (("e4m3", ml_dtypes.float8_e4m3fn), ("e5m2", ml_dtypes.float8_e5m2)):
        assert (encode(x, name) == x.astype(dtype).view(np.uint8)).all()
        ours, theirs = seconds(partial(encode, x, name)), seconds(partial(x.astype, dtype))
        print(
            f"encode 16 M to {name}: {1e3 * ours:.0f} ms, ml_dtypes {1e3 * theirs:.0f} ms, "
            f"{theirs / ours:.2f} x"
        )
    for m, n, k in ((64, 64, 8192), (512, 512, 1024), (1024, 1024, 512)):
        a, b = (encode(rng.standard_normal((rows, k)), "e4m3") for rows in (m, n))
        for promote_every in (None, 128):
            run = partial(tensor_core_dot, a, b, formats="e4m3", promote_every=promote_every)
            rate = m * n * k / seconds(run) / 1e6
            tracemalloc.start()
            run()
            peak = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
            print(
                f"tensor_core_dot {m} x {n} x {k}, promote_every={promote_every}: "
                f"{rate:.0f} M products/s, peak {peak:.0f} MiB"
            )


if __name__ == "__main__":
    main()
