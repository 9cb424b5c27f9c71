"""On a Hopper GPU: python -m tests.recordings.record [FILE]"""

import sys

import numpy as np
import torch
import triton

from . import cases


def main(target=cases.RECORDING):
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        sys.exit("recording needs a Hopper GPU")
    about = (
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"
    )
    outputs = {name: case("cuda") for name, case in cases.ALL.items()}
    np.savez_compressed(target, about=about, **outputs)
    print(f"{len(outputs)} cases from {about} in {target}")


if __name__ == "__main__":
    main(*sys.argv[1:])
