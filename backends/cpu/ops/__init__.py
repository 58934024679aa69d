"""The ops. Each is a `@kernel` named after the op that it implements, and `portable_sampling.ops` has its contract."""
