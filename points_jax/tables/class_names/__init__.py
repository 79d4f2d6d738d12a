"""Class names as a prior for a category, which covers the classes that have no label."""
