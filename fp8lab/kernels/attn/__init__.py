"""FP8 attention: the input cast, the forward and backward kernels, and the torch op."""
