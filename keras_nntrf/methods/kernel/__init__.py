"""The method of `NonlinearLayer`: kernel ridge regression, followed by a layout."""
