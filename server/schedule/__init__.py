"""Who gets a slot, and whose chunk is next."""
