"""From bursts to fixes and tracks, and the watchers of their quality."""
