"""Classification networks and losses."""
