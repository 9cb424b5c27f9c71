"""What the Gluon kernels for Hopper share. Only `support` may be imported under any Triton."""
