"""Scenarios run in forked ranks and patch there, so this process stays stock and its imports are shared."""

import os
import sys

import pytest
from hypothesis import settings

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("TORCH_EXTENSIONS_DIR", os.path.join(sys.prefix, "torch_extensions"))  # One for each stack.
os.environ.pop("SAFE_MODULES_DISABLE", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

pytest.register_assert_rewrite("scenarios")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="try every accident to a checkpoint, not a seeded share")
