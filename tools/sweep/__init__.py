"""Runs every repro on many releases of the libraries, and writes what we claim of them. See docs/testing.md."""
