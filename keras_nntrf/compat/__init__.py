"""Keeping what earlier releases stored usable."""
