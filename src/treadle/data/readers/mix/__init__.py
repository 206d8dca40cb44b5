"""How a Loader reads a `Mix`. Stored runs continue in its order, which docs/mixtures.md specifies and the tests pin."""
