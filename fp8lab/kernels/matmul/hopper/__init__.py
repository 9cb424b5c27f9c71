"""The matmul kernel for Hopper, in Gluon."""
