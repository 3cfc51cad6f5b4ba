"""How well bits per byte agree with retrieval: `python -m benchmarks.agreement NTREX MODEL MODEL...`.

NTREX has the same sentences in every language. Bytes differ by script, so only models are compared, within a language.
"""

import argparse
import itertools

from scipy import stats

from xlm_platform.evaluate.aligned import load_aligned
from xlm_platform.evaluate.losses import bits_per_byte
from xlm_platform.evaluate.spans import choose_spans
from xlm_platform.evaluate.transfer import default_layer, retrieval
from xlm_platform.models.load import load_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ntrex")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--languages", nargs="+")
    parser.add_argument("--sentences", type=int, default=100)
    parser.add_argument("--spans", type=int, default=60)
    arguments = parser.parse_args()
    aligned, results = load_aligned(arguments.ntrex, arguments.languages, arguments.sentences), []
    spans = {code: choose_spans([own for own, _ in pairs], arguments.spans) for code, pairs in aligned.items()}
    print("| model | language | bits per byte | retrieval |\n|---|---|--:|--:|")
    for name in arguments.models:
        model = load_model(name)
        found = retrieval(model, aligned, default_layer(model))
        results.append({code: (bits_per_byte(model, spans[code], code), found[code]["accuracy"]) for code in aligned})
        for code, (bits, accuracy) in results[-1].items():
            print(f"| {name} | {code} | {bits:.3f} | {accuracy:.1%} |", flush=True)
    leads = [
        (1 - a[code][0] / b[code][0], a[code][1] - b[code][1])
        for a, b in itertools.combinations(results, 2)
        for code in aligned
    ]
    agreeing = sum(bits * accuracy > 0 for bits, accuracy in leads)
    print(
        f"\nThe model with fewer bits retrieves better in {agreeing} of {len(leads)} comparisons. "
        f"The two leads have a rank correlation of {stats.spearmanr(*zip(*leads, strict=True))[0]:.2f}."
    )


if __name__ == "__main__":
    main()
