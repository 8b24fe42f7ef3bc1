"""The method of `NonlinearLayer`: class scores from radial units, laid out as outputs."""
