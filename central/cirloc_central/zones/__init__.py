"""From tracks to events: who is in which zone, and who has fallen silent."""
