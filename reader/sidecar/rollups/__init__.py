"""Rollups over HTTP. A caller chooses a range and filters, and never sends a stage."""
