"""Where a model fails, why, and what to do about it."""
