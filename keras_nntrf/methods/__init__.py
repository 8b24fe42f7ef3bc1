"""The learning methods, which work on checked rows and give plain arrays."""
