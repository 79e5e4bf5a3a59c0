"""Keeps patches/: the diffs and the bug reports that are staged for upstream. patches/README.md is its manual."""
