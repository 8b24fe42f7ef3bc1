"""Judging predictions on rows that were held out."""
