"""Detection networks and losses."""
