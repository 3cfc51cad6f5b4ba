"""Temperature sampling, for the vocabulary's sample and for training alike."""

from collections.abc import Mapping


def temperature_shares(sizes: Mapping[str, int], alpha: float) -> dict[str, float]:
    """q_i = p_i^α / Σ p_j^α, with p_i = n_i / Σ n_k. α = 1 is the corpus as it is; α = 0 treats all alike."""
    total = sum(sizes.values())
    weights = {language: (size / total) ** alpha for language, size in sizes.items()}
    norm = sum(weights.values())
    return {language: weight / norm for language, weight in weights.items()}
