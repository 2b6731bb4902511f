"""What the commands do besides making video."""
