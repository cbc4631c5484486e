"""Choosing examples, naming, merging, labelling and editing concepts."""
