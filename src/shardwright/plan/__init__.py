"""The planner: estimating the time and memory of layouts, and searching them."""
