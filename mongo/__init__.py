"""MongoDB mechanics that know nothing of Truetally."""
