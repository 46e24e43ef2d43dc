"""Analysing, matching and rewriting pipelines. Nothing here does I/O."""
