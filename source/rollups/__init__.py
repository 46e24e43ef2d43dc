"""Counting a user's collection for a rollup."""
