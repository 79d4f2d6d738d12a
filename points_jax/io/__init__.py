"""File input and output: one module for each format, detection of headers and ids, and atomic writes."""
