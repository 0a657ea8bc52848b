"""From the agents' captures and a reference track to a labelled recording."""
