"""Work that the libraries put off until first use, and that every forked rank would therefore repeat."""

import compileall
import contextlib
import importlib
import sys

import safe_modules

# By the module whose presence shows that the collected tests will need them. Releases differ in which exist.
LATE_IMPORTS = {
    "torch._dynamo": """
        torch._dynamo.repro.after_dynamo torch._inductor.compiler_bisector torch._subclasses.schema_check_mode
        torch.export._trace torch.profiler._cupti_monitor
    """,
    "torch.distributed.checkpoint": "torch.distributed.checkpoint._fsspec_filesystem",
    "accelerate": "torch.distributed.algorithms.ddp_comm_hooks",
    "deepspeed": """
        deepspeed.module_inject.auto_ep_config deepspeed.module_inject.auto_ep_layer
        deepspeed.runtime.quantization.config deepspeed.runtime.superoffload.superoffload_stage3
        deepspeed.runtime.zero.muon.muon_optimizer
    """,
}


def warm_up():
    # Under PYTHONDONTWRITEBYTECODE each rank would compile again whatever a fix imports when it first acts.
    compileall.compile_dir(safe_modules.__path__[0], quiet=2)
    for trigger, names in LATE_IMPORTS.items():
        for name in names.split() if trigger in sys.modules else ():
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
    if deepspeed := sys.modules.get("deepspeed"):
        getattr(deepspeed.ops, "__compatible_ops__")  # noqa: B009  Reading it runs the compiler, for seconds.
    if mappings := sys.modules.get("transformers.conversion_mapping"):
        mappings.get_checkpoint_conversion_mapping("llama")  # Compiles a thousand patterns, for all models at once.
