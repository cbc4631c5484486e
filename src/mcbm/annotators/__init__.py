"""What names and labels concepts: one small protocol, and its implementations."""
