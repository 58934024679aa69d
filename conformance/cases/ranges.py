"""The ranges of the settings that several ops share. A rule with its own module declares them there."""

from ..harness.dimensions import vary

# Slight values lie so near the one that is off, and large ones so far, that a narrow type loses them.
vary("temperature", slight=(1.00005, 0.99995, 5e-5, 0.004), strong=(0.05, 9.1, 100.3))
vary("top_p", slight=(0.99995, 0.995), strong=(1e-4, 0.011))
vary("min_p", slight=(5e-5, 0.005), strong=(0.9, 0.99, 1.0))
vary("top_k", large=(300, 40_000, 70_000, 140_000))
vary("repetition", "window_repetition", slight=(1.00005, 0.99995, 1.005), strong=(10.3, 0.05))
for _prefix in ("", "window_"):
    vary(f"{_prefix}frequency", f"{_prefix}presence", slight=(5e-5, -5e-5, 0.005), strong=(1.99, -1.99))
vary("bias_values", slight=(5e-5, -0.005), strong=(99.9, -99.9, 10_001.0))
vary("positions", large=(300, 40_000, 140_000, 2**24 + 5, 2**31 - 100))
vary("min_lengths", large=(400, 50_000, 140_001, 2**24 + 9, 2**31 - 1))
vary("counts", large=lambda batch: batch.counts.sign() * batch.by_slot("many", (300, 40_000, 70_000))[:, None])
vary("k", none=0, large=lambda batch: min(batch.shape.vocab, 1000))
