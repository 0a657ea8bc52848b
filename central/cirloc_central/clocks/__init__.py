"""Free-running clocks: follows them from the beacons, and puts bursts on one time."""
