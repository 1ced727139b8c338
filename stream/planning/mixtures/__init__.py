"""`Mix`, and the planner that takes a quota from each source for every buffer."""
