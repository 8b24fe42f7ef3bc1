"""A search under KerasTuner's chief and workers."""
