"""Stores records as named arrays and a JSON manifest, under the keys that their fields are annotated with."""
