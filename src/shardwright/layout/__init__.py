"""The rules and counts that the planner and the trainer share."""
