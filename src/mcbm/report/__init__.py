"""The HTML report, and the same figures for papers."""
