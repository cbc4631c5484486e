"""Loading a black box, extracting its features and fine-tuning it."""
