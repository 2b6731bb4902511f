"""Rank processes: their collectives, command loop and supervisor."""
