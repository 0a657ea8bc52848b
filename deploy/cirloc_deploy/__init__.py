"""The commands that users type, and what puts a model into service."""
