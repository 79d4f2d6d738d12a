"""JAX's persistent compilation cache. JAX executes its entries, so only the user may have write access."""

from points_jax.runtime.cache_directory import create_private_directory

_MAX_CACHE_BYTES = 256 << 20  # JAX evicts the least recently used entries


def enable_compilation_cache() -> None:
    """Turns the cache on for this process, in a private directory unless JAX is configured with one."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None and (directory := create_private_directory()):
        jax.config.update("jax_compilation_cache_dir", str(directory))
        if jax.config.values["jax_compilation_cache_max_size"] < 0:  # JAX's default, which is no limit
            jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
    # A short run mostly compiles small programs, which JAX's default thresholds would not cache.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
