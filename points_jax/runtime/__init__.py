"""Backends: chunks on threads, one accelerator, or a ring of devices."""
