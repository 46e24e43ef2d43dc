"""What an operator inspects and changes. None of it runs in the daemon, but for the gauges."""
