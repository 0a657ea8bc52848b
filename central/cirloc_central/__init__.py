"""The central server: records in, positions out."""
