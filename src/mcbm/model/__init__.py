"""The concept layer, the finished model, explanations and export."""
