"""Outputs recorded on a GPU, the cases that gave them, and the script that records them."""
