"""From raw files to token shards, each stage cached by content."""
