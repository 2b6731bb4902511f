"""Sessions' walks, kept for downloading, for going on from, and for a restart."""
