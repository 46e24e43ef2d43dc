"""What an operator inspects and changes around the projector, one job a file."""
