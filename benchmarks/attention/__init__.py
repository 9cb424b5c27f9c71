"""Attention beside cuDNN and torch's flash, in one run: python -m benchmarks.attention"""
