"""Any container to checked arrays; targets; column statistics."""
