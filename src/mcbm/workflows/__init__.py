"""What the commands do: each workflow calls stages in order, and caches their results."""
