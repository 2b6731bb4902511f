"""One record for each session, in a database and a store that every replica can read."""
