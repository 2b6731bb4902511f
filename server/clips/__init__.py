"""Clips: jobs that are stored, run, retried and expired."""
