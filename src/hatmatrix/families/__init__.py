"""Links, distributions and losses."""
