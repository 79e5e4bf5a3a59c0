"""The last import of the server from which ranks on CUDA are forked."""

import gc

from warm_up import warm_up

warm_up()
gc.freeze()
