"""Temperature sampling, for the vocabulary's sample and for training alike."""

from collections.abc import Mapping


def temperature_shares(sizes: Mapping[str, float], alpha: float) -> dict[str, float]:
    """q_i = p_i^α / Σ p_j^α, with p_i = n_i / Σ n_k. α = 1 is the corpus as it is; α = 0 treats all alike."""
    total = sum(sizes.values())
    return normalised({language: (size / total) ** alpha for language, size in sizes.items()})


def normalised(weights: Mapping[str, float]) -> dict[str, float]:
    total = sum(weights.values())
    return {name: weight / total for name, weight in weights.items()}


def capped(shares: Mapping[str, float], caps: Mapping[str, float]) -> dict[str, float]:
    """Hold each share to its cap, and spread the excess on the others in proportion. From equal shares, this is UniMax.

    The result sums to less than 1 if the caps do.
    """
    result = {}
    budget_left = 1.0
    shares_left = sum(shares.values())
    tightest_first = sorted(shares, key=lambda name: caps[name] / shares[name])
    for name in tightest_first:
        result[name] = min(caps[name], budget_left * shares[name] / shares_left)
        budget_left -= result[name]
        shares_left -= shares[name]
    return {name: result[name] for name in shares}
