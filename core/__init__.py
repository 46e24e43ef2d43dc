"""Truetally."""
