"""Counting the user's collections: by ids, by range or whole."""
