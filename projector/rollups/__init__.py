"""Keeping rollups: the daemon's fold, builds and audits, and an operator's commands."""
