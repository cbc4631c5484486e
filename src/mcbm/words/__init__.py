"""Phrases, and the image-text model that compares them with photos."""
