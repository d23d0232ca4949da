"""Starting worker processes, or joining those of another launcher."""
