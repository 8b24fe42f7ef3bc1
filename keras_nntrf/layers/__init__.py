"""Frozen layers that learn their weights in `adapt`."""
