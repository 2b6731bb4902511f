"""What the model needs from its hardware: collectives, fixed buffers, graphs and timers."""
