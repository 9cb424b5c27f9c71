"""Faulty and sound FP8 implementations, and how well fp8lab and other rules tell them apart."""
