"""What a backbone makes of a data set: extraction, its cache, and Ray."""
