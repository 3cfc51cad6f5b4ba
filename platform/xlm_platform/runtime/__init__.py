"""Start, join and use Ray, on this machine or on a cluster."""
