from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from safe_modules._runtime.events import is_being_traced, listing
from safe_modules.engine.fix import BugReport, Fix

FIX = Fix(
    id="peft.disable-adapter",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom="After disable_adapter(), adapter weights that the script had frozen are silently trained.",
    cause="Leaving it makes all of the active adapter's weights trainable, and all the others' frozen.",
    remedy="Put requires_grad back as it was, unless the script has changed it or the adapter inside the block.",
    affected="peft 0.16.0 to 0.22.0, at least",
    links=("https://github.com/huggingface/peft/issues/3447",),
    no_diff_because="peft's own tests assert this behaviour, and a pull request against it was closed unmerged.",
    bug_report=BugReport(
        title="Leaving disable_adapter() makes frozen adapter weights trainable",
        proposal=(
            "Note each parameter's requires_grad on entry, and put it back on exit unless the block has set another "
            "adapter. Under FSDP2 that has to reach the shards, in _reenable_on_fsdp_shards. This reverses what "
            "test_disable_adapter_after_forward_sets_requires_grad_on_shards asserts. If that behaviour is meant, "
            "say so in the docstring of disable_adapter, and warn when leaving it changes which weights are trained."
        ),
    ),
)


@FIX.wraps("peft.peft_model", "PeftModel.disable_adapter")
def _disable_adapter(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_being_traced():
        return original(model, *args, **kwargs)
    return _restoring(model, lambda: original(model, *args, **kwargs))  # A decorator needs a block for each call.


@contextlib.contextmanager
def _restoring(model: Any, block: Callable[[], Any]) -> Iterator[Any]:
    parameters = dict(model.named_parameters())

    def flags() -> list[bool]:
        return [each.requires_grad for each in parameters.values()]

    before, is_untouched = flags(), False
    try:
        with block() as value:
            inside = flags(), model.active_adapter
            try:
                yield value
            finally:
                is_untouched = inside == (flags(), model.active_adapter)
    finally:
        changed = [name for name, was, now in zip(parameters, before, flags(), strict=True) if was != now]
        if changed and is_untouched:
            for name in changed:
                parameters[name].requires_grad_(not parameters[name].requires_grad)
            FIX.repaired(f"put back requires_grad of {listing(changed, 2)}, which disable_adapter() had changed")
