"""Rollups against MongoDB's own answers. Nothing here shares code with the product."""
