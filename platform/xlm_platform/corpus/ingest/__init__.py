"""Turn raw files into text shards."""
