"""Crash-safe saves: whenever a job is killed or its disk fills, the last whole checkpoint still loads.

Hazards: ranks may have a disk each, or share one whose listings lag. A script may save on one rank alone, and may read
or edit the files afterwards. Every checkpoint must still load unpatched. docs/checkpoints.md has the formats.

`torch_save`, with `_replacing`, is the simplest. `accelerate_state`, `trainer_checkpoint` and `deepspeed_tag` each put
one protocol around a library's save. To learn it, read `_saving`, then `_marker`, `_previous` and `_manifest`, and for
the load `_folder`, `_loading` and `_integrity`. `dcp_overwrite` has a commit of its own, in `_dcp`.
"""
