"""The stored positions and events: their files, how long they stay, and questions to them."""
