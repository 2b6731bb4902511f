"""One module for each subcommand. Not a public interface."""
