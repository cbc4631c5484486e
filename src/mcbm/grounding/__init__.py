"""Concepts with a place: regions; then propose names, score them, admit them and learn them."""
