"""Held-out loss against wall-clock time, for our recipes and for transformers' ModernBERT."""
