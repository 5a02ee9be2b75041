"""What leans on JAX's semi-public API, or works around a backend."""
