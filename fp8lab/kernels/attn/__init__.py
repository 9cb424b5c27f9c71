"""Attention. A call goes from `api` through `ops` to `passes`, which casts the inputs and launches
the kernels in `portable` or `hopper`. The name `attention` belongs to the public function."""
