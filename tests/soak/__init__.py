"""Mixed work under random faults, with every read checked. See docs/testing.md."""
