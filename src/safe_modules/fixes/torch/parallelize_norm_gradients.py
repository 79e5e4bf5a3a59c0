from __future__ import annotations

import functools

from safe_modules.engine.fix import BugReport, Fix
from safe_modules.fixes._tensor_parallel import (
    sum_after_the_script,
    sum_norm_gradients,
    torch_shards,
)

FIX = Fix(
    id="torch.parallelize-norm-gradients",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="After parallelize_module, the gradients of q_norm and k_norm are wrong, with no error.",
    cause="All heads share these norms, so a rank sees only its own heads' part of the gradient, and nothing sums it.",
    remedy="Sum the gradient over the ranks before it is used, unless the plan or the script has already done so.",
    affected="torch 2.13.0, at least",
    no_diff_because="The gap is in the user's plan, and torch's styles know nothing of attention.",
    bug_report=BugReport(
        title="A per-head norm gets a partial gradient after parallelize_module, with no error",
        proposal=(
            "Add a style for a module whose parameters are replicated while its input is a local shard, which sums "
            "their gradients over the mesh, and use it for q_norm and k_norm in the tensor-parallel documentation."
        ),
    ),
)


FIX.on(torch_shards)(functools.partial(sum_norm_gradients, FIX))
sum_after_the_script(FIX)
