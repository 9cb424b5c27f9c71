"""Sound FP8 attention implementations and inputs for them, sharing no code with fp8lab."""
