"""Extends pairs.json until each op's cases have every pair of levels. Stored cases keep their numbers."""

import json
from itertools import combinations, product

from covertable import make

from portable_sampling.ops import OPS
from portable_sampling_conformance.cases import all_cases
from portable_sampling_conformance.cases.generated.pairs import ARRAYS, stored_points
from portable_sampling_conformance.harness.dimensions import DTYPES, OFF, dimensions_of, requirements_of

ATTEMPTS = 5
# Roughly how many times longer a case takes at this level.
COSTS = {
    "batch": {"hundred": 3, "most": 9},
    "vocabulary": {"32000": 3, "262144": 12},
    "history size": {"140000": 4},
    "draft size": {"33": 2},
}
# The three largest shapes of logits, which get a dtype each.
LARGEST = (("most", "262144"), ("hundred", "262144"), ("most", "32000"))
# With both options off these ops do nothing, so such a case would cover its other pairs in name only.
EITHER = {"apply_logit_bias": ("allowed_ids", "bias_ids"), "apply_top_k_top_p": ("top_k", "top_p")}


def pairs_in(points):
    return {pair for point in points for pair in combinations(sorted(point.items()), 2)}


def missing_pairs(op, points):
    """Those that some call could have."""
    dimensions, needs = dimensions_of(op), set(requirements_of(op))
    possible = set()
    for one, other in combinations(sorted(dimensions), 2):
        for level, other_level in product(dimensions[one], dimensions[other]):
            on, off = (one, other) if other_level == OFF else (other, one)
            if (level == OFF) == (other_level == OFF) or (on, off) not in needs:
                possible.add(((one, level), (other, other_level)))
    return possible - pairs_in(points) - {tuple((name, OFF) for name in EITHER.get(op, ()))}


def cost(point):
    total = 1
    for name, costs in COSTS.items():
        total *= costs.get(point.get(name), 1)
    return total


def cheapened(op, points, kept):
    """With each size at its cheapest level that leaves every pair covered."""
    dimensions, everything = dimensions_of(op), pairs_in(points)
    for point in sorted(points[kept:], key=cost, reverse=True):
        others = pairs_in(each for each in points if each is not point)
        for name in (name for name in COSTS if name in point):
            cheaper = (level for level in dimensions[name] if everything <= others | pairs_in([point | {name: level}]))
            point[name] = next(cheaper)
    return points


def extended(op, stored):
    dimensions = dimensions_of(op)
    constraints = [
        {"operator": "fn", "requires": [one, needed], "evaluate": lambda p, a=one, b=needed: p[a] == OFF or p[b] != OFF}
        for one, needed in requirements_of(op)
    ]
    if either := EITHER.get(op):
        constraints.append({"operator": "fn", "requires": either, "evaluate": lambda p: {*map(p.get, either)} != {OFF}})
    presets = [{name: level for name, level in point.items() if name in dimensions} for point in stored]
    if not stored and "dtype" in dimensions:
        presets = [
            {"batch": rows, "vocabulary": vocab, "dtype": dtype}
            for (rows, vocab), dtype in zip(LARGEST, DTYPES, strict=True)
        ]
    if not stored and op in ("post_update", "end_step"):  # Only with these tables is their vocabulary a size.
        presets = [{"seen": "usual", "vocabulary": "262144", "history size": "140000"}]
    factors = {name: list(levels) for name, levels in dimensions.items()}
    attempts = (make(factors, constraints=constraints, presets=presets, salt=salt) for salt in range(ATTEMPTS))
    points = min((cheapened(op, each, len(presets)) for each in attempts), key=lambda each: sum(map(cost, each)))
    # A simulator runs only the first few.
    return points[: len(stored)] + sorted(points[len(stored) :], key=lambda p: (cost(p), -is_full(p)))


def is_full(point):
    return sum(level not in (OFF, "few", "one") for level in point.values())


def main():
    all_cases()
    stored, arrays = stored_points(), {}
    for op in sorted(OPS):
        points, names = stored.get(op, []), list(dimensions_of(op))
        if missing_pairs(op, points):
            points = extended(op, points)
        assert not missing_pairs(op, points), op
        arrays[op] = {"dimensions": names, "cases": [" ".join(point[name] for name in names) for point in points]}
        print(f"{op}: {len(names)} dimensions, {len(points)} cases", flush=True)
    ARRAYS.write_text(json.dumps(arrays, indent=1) + "\n")


if __name__ == "__main__":
    main()
