"""Times points_jax on JAX's default device, against the peer libraries that are installed."""
