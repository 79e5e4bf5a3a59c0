"""Internal. The logic behind the fixes of losses, loaders and metrics."""
