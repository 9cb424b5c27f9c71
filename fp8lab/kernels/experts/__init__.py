"""`kernels.moe`: sort the tokens by expert, two grouped matmuls, and the weighted sum."""
