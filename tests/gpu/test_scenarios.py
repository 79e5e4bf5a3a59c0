"""Stands for every file in tests/scenarios/<subject>/, on an accelerator. tests/collection.py collects them."""
