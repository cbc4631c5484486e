"""Data set layouts, splits, image decoding and the drawn demo set."""
