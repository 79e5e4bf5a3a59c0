"""The last import of the server from which ranks on CUDA are forked."""

import gc

from safe_modules.repro import warm_up

warm_up()
gc.freeze()
