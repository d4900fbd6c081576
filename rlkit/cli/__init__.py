"""The `rlkit` command."""
