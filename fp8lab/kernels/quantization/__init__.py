"""`kernels.quantize`: one pass where a block fits in registers, and two where not."""
