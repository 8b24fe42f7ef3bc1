"""The method of Valls et al.: a three-layer network, trained with restarts."""
