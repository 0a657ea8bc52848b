"""Changes to a site while it runs."""
