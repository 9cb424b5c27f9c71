"""Inline PTX that computes on registers alone, as in casts and softmaxes."""
