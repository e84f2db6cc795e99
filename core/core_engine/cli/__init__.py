"""The `core-engine` command, one file for each subcommand."""
