"""The array interface: validates and scales the inputs, runs a method, and returns the user's units."""
