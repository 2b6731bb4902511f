"""Finding, reading and mapping weights."""
