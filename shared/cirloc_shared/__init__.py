"""What two or more roles need: the site, time, and the formats on disk and on the wire."""
