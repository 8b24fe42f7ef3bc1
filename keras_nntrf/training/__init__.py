"""The network, its objective, the solver and restarts."""
