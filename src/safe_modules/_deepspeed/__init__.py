"""Internal. The logic behind the DeepSpeed fixes and `check-config`."""
