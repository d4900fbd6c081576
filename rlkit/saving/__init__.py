"""What checkpoints and saved policies share: the file format, and the description of an agent."""
