"""Stands for every file in tests/scenarios/<subject>/, on the CPU. tests/collection.py collects them."""
