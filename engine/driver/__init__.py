"""The front end's side of the ranks: the manager, which owns every session, and the making of chunks. No torch."""
