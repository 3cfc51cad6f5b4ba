"""Language codes: what they mean, and which ones match."""
