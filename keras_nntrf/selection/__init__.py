"""Choosing columns: arrays in, masks and scores out."""
