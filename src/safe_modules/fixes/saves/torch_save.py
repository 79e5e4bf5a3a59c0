from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix
from safe_modules.fixes.saves._writers import SERIALIZATION, bytes_of_tensors, enclosing_save, is_a_path, is_claimed

FIX = Fix(
    id="torch.torn-file",
    kinds=("repairs", "warns"),
    added_in="0.2.0",
    symptom=(
        "A torch.save that is killed or fills the disk loses the file that it was overwriting. The restart dies with "
        '"failed finding central directory", or on a file with no data.'
    ),
    cause="The file is truncated first, and then written in place.",
    remedy="Write the same bytes to a new file in a hidden folder beside it, and replace the old one in one step.",
    links=("https://github.com/Lightning-AI/pytorch-lightning/issues/688",),
    log_lines=(
        "PytorchStreamReader failed && PytorchStreamWriter failed",
        "PytorchStreamReader failed && No space left on device",
        "PytorchStreamReader failed && resum",
    ),
    shared_lines=(
        "PytorchStreamReader failed locating file data.pkl",
        "PytorchStreamReader failed reading zip archive: failed finding central directory",
    ),
)


@FIX.wraps(SERIALIZATION, "save", "obj", "f")
def _save(original: Callable[..., Any], /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    # Nothing can be imported any more once the interpreter is shutting down.
    if not is_a_path(f) or is_claimed() or enclosing_save(f) or sys.is_finalizing():
        return original(obj, f, *args, **kwargs)
    from safe_modules.fixes.saves._replacing import write_at_once

    return write_at_once(
        os.fspath(f),
        lambda path: original(obj, path, *args, **kwargs),
        FIX,
        FIX.id,
        least_size=lambda: bytes_of_tensors(obj),
    )
