"""Programs for `safe-modules check` to judge, and a quick way to run it on them."""
