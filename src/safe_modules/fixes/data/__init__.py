"""Data: each epoch shows every example once, and a resumed job reads the batches that an unbroken one would.

Hazards: a script may load a checkpoint only to look at it, or may set its own epoch and skip its own batches. Loaders
read ahead, and their workers draw random numbers in other processes. Ranks may iterate a loader alone.

A *pass* is one iteration over a loader, and a loader's *place* is its epoch, its shuffle and how far its pass has got.

`sharded_twice`, `epochs`, `gathering`, `shared_shuffle` and `lightning_epoch` each stand alone. For the resume, read
`data_order`, then `_places`, `_passes`, `_replay` and `_workers`; `_data_order` has the file.
`resumed_draws` does the same for Trainer, and `shuffle_buffer` for streams.
"""
