"""Writing a pipeline as a file that runs without this package."""
