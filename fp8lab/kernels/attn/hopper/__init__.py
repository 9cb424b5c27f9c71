"""The fast kernels for Hopper, in Gluon. They round as the portable ones do."""
