"""Watching: one person steers a world, and any number see it."""
