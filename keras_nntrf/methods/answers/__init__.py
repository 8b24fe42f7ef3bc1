"""What a model answers besides its prediction: intervals, sets, novelty, drift and shares."""
