"""Stands in for the package of DeepSpeed's own tests, which its releases leave out."""
