"""Internal. The logic of `safe-modules check`, which `patch_all()` never imports. docs/architecture.md has a map."""
