"""Rows that are read a chunk at a time, or that are spread over workers."""
