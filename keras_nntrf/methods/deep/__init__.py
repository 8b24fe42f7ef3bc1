"""The method of `DeepMetricLayer`: a network whose outputs are trained for nearest neighbours."""
