"""RMSNorm and SwiGLU, each in one pass with the cast that follows it."""
