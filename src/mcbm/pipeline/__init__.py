"""The stages in order. Start reading at `mechanistic.py`, the paper's figure 1."""
