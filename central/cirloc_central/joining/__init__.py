"""From the agents' records to whole bursts, each with its time."""
