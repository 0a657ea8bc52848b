"""What a site's hosts need: units, certificates and the proxy."""
