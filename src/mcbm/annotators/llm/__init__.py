"""Annotators that are language models: behind a server, or in this process."""
