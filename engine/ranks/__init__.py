"""What runs in a rank's process: start-up, the command loop and the stages of a chunk."""
