"""RMSNorm and SwiGLU, each fused with the cast that follows it."""
