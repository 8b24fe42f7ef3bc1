"""The public layers, and the base classes that they share."""
