"""What the front end and the ranks share: their messages, sockets and processes. No torch."""
