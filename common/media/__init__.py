"""Decoding and augmenting pictures, sound and video."""
