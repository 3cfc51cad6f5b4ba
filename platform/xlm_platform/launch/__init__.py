"""Start workers on Ray Train, and keep them going through faults."""
