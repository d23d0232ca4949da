"""A run's console output, metrics and event files, and the reports that are built from them."""
