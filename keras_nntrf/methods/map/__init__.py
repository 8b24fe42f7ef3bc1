"""The map: placing rows by their prediction and a learned metric, and keeping an earlier one."""
