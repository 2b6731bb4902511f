"""Renders a small procedural world and trains the demo model on it. Not part of the installed package."""
