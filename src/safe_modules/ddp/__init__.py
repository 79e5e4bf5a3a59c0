"""DDP that survives unused parameters, for one model and without `patch_all()`. The fix shares this logic.

DDP's reducer all-reduces a bucket once each of its parameters has a gradient. If a rank skips a parameter, it never
launches that bucket, and its peers wait. So when backward ends, we mark what is missing as ready, with zeros.

Two things make that harder. The late buckets must keep their place among any other collectives of the backward pass,
since ranks pair collectives by their order alone. And a parameter that no rank used must keep `grad=None`, as it
would in one process, without a collective being added to healthy steps.

Read in this order:

- `_tracker`: the states of one module's step, with a diagram.
- `_steps`: what runs around forward and backward, and moves the trackers on.
- `_overlap`: whether a step may reduce during backward, as unpatched DDP does, or must wait for its end.
- `_reduction` and `_globally_unused`: finishing a reduction, and restoring `None`.

The rest can wait: `_reducer`, `_graph` and `_deferred` touch torch's internals, `_report` has the messages, and
`_unaveraged` only warns.
"""

from typing import TYPE_CHECKING

from safe_modules import _lazy

if TYPE_CHECKING:
    from safe_modules.ddp._drop_in import allow_unused_parameters

__all__ = ["allow_unused_parameters"]

# The fix imports this package in the middle of `import torch`, when most of torch does not exist yet.
__getattr__ = _lazy.exports(__name__, allow_unused_parameters="_drop_in")
