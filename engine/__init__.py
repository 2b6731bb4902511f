"""The model, the ranks that run it, and its ledger. Never imports `server`."""
