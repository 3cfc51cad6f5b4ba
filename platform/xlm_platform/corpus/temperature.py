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
    """No share above its cap, and what is over spread on the others in proportion. From equal shares, this is UniMax.

    The result sums to less than 1 if the caps do.
    """
    result, left, weight = {}, 1.0, sum(shares.values())
    for name in sorted(shares, key=lambda name: caps[name] / shares[name]):
        result[name] = min(caps[name], left * shares[name] / weight)
        left, weight = left - result[name], weight - shares[name]
    return {name: result[name] for name in shares}
