"""Which files there are, and what their paths mean."""
