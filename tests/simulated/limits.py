"""The tests of tests/gpu that cannot run on the simulated device, and why. All the others do."""

_NO_GLOO = "It gives device tensors to gloo itself, which knows only the CPU and CUDA."

_BY_NAME = "The library knows only the devices that it has code for."

CANNOT_RUN = {
    "TestBitsandbytes::*": _BY_NAME,
    "TestDdpFrameworks::test_lightning_*": _BY_NAME,
    "TestWatchedLoops::test_a_nan_is_traced_to_its_step_and_rank[_lightning]": _BY_NAME,
    "TestWatchedLoops::test_a_parted_weight_is_named[_lightning]": _BY_NAME,
    "TestWatchedLoops::test_a_healthy_run_hears_nothing[_lightning]": _BY_NAME,
    "TestDdpPatterns::test_equals_one_process[sparse]": "The device has no sparse tensors, and NCCL takes none.",
    "TestLoaders::test_strided_collectives": _NO_GLOO,
    "test_repro_passes_patched[torch.gloo-*": _NO_GLOO,
    "TestCosts::*": "Only CUDA counts its memory and its waits.",
}


def can_run(item):
    name = f"{item.cls.__name__}::{item.name}" if item.cls else item.name
    return not any(name == each or (each.endswith("*") and name.startswith(each[:-1])) for each in CANNOT_RUN)
