"""What the server from which ranks on CUDA are forked imports, once for all of them. It must not start CUDA."""

import contextlib
import gc
import importlib
import os
import sys

from safe_modules.repro import warm_up

# Importing these starts CUDA, and transformers and peft import them if they can.
_HIDDEN = ("torchao", "bitsandbytes")

sys.modules.update(dict.fromkeys(_HIDDEN))
for name in os.environ["MODULES_FOR_THE_RANKS"].split():
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
warm_up()
for name in _HIDDEN:
    del sys.modules[name]
gc.freeze()
