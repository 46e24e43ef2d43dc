"""The stored format of rollups: their records, and a collection of rows for each."""
