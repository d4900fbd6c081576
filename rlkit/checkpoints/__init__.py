"""Checkpoints: their format, their store, migrations and resuming."""
