"""A run's settings: their declaration, TOML files, presets, and the user's code that they name."""
