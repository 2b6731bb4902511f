"""The front end's side of the ranks: it supervises them and drives each session's chunks. No torch."""
