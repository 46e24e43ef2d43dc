"""The stored format and every MongoDB detail."""
