"""What a model got wrong: shortcuts, failing slices and doubtful labels."""
