"""The cast to a scaled narrow format, as an operation whose kernels can be checked."""
