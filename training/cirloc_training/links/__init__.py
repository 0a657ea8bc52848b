"""The default model: one network for all sites, which each site then teaches further."""
