"""Metrics, the comparison of methods and the audit of annotators."""
