"""Tiny models, photos and servers that the tests make for themselves."""
