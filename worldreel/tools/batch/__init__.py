"""`generate --batch`: a clip for each line of a file, made here or on a server."""
