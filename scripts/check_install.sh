#!/usr/bin/env bash
# Install the committed tree as users do, in new environments outside it, and use it there:
# as a wheel without torch, as a wheel with the kernels extra, and from a git URL.
set -euo pipefail
repo=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
commit=$(git -C "$repo" rev-parse HEAD)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

fails_saying() { # WORDS COMMAND...
  if "${@:2}" >said.txt 2>&1 || ! grep -F -- "$1" said.txt; then
    cat said.txt
    echo "expected a failure that says: $1" >&2
    exit 1
  fi
}

"${PYTHON:-python3}" -m venv env
export PATH=$scratch/env/bin:$PATH
mkdir source
git -C "$repo" archive "$commit" | tar -x -C source
pip wheel --quiet --no-deps ./source
rm -r source
wheel=$(echo fp8lab-*.whl)

echo "== the wheel, without torch"
pip install --quiet "$wheel" pytest safetensors
fails_saying "No module named 'torch'" python -c "import torch"
cat >test_user.py <<'PYTHON'
import numpy as np
import safetensors.numpy

from fp8lab import reference, vis_close

expected = reference.attention(*np.random.default_rng(0).standard_normal((3, 1, 50, 2, 32)))
out = np.ascontiguousarray(expected["out"].emulated, np.float32)
safetensors.numpy.save_file({"o": out}, "kernel.safetensors")
np.savez("reference.npz", out=out)


def test_right():
    vis_close(out, expected)


def test_wrong():
    vis_close(2 * out, expected)
PYTHON
pytest -q -k right
fails_saying "fp8lab reports" pytest -q
fp8lab diff kernel.safetensors reference.npz
echo x >dump.pt
fails_saying "pip install torch" fp8lab show dump.pt
fails_saying '[kernels]' fp8lab demo
python "$repo/scripts/measure.py"

echo "== the wheel, with the kernels extra"
pip install --quiet "${TORCH:-torch}" "${wheel}[kernels]"
fp8lab demo

echo "== a git URL"
pip uninstall --quiet --yes fp8lab
pip install --quiet "fp8lab[kernels] @ git+file://localhost$repo@$commit"
fp8lab demo
