"""What one question to the API may cost."""

MAX_ROWS = 100_000
MAX_READ_BYTES = 2.5e9
"""Over a day of 300 tags at 1 Hz."""
MAX_QUERY_S = 30.0
MAX_WAITING = 16
