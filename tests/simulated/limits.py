"""The tests of tests/gpu that cannot run on the simulated device, and why. All the others do."""

_NO_GLOO = "It gives device tensors to gloo itself, which knows only the CPU and CUDA."

CANNOT_RUN = {
    "TestDdpPatterns::test_equals_one_process[sparse]": "The device has no sparse tensors, and NCCL takes none.",
    "TestLoaders::test_strided_collectives": _NO_GLOO,
    "test_repro_passes_patched[torch.gloo-strided]": _NO_GLOO,
}


def can_run(item):
    return item.nodeid.partition("::")[2] not in CANNOT_RUN
