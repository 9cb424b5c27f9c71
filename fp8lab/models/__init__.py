"""Whole torch models: record their attention calls, and say what each recipe would cost."""
