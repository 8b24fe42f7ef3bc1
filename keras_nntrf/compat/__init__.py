"""Compatibility with the files that earlier releases saved."""
