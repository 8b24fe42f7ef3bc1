"""Tables with columns of any type."""
