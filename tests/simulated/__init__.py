"""An accelerator for machines that have none. docs/testing.md says what it can show, and what it cannot.

accelerate, transformers, DeepSpeed and safetensors accept only the device names on their own lists. So this device
takes one of those, "mlu", and the libraries follow their paths for an accelerator with no change to them.
"""

import importlib.machinery
import os
import sys
import types

import torch

from simulated.build import load_libraries
from simulated.device_module import DeviceModule

DEVICE = "mlu"


def install():
    """Call it before the libraries are imported, since they look for devices once. There is no undo."""
    early = {"accelerate", "deepspeed", "transformers"} & sys.modules.keys()
    assert not early, f"{early} has already looked for devices"
    torch.utils.rename_privateuse1_backend(DEVICE)
    library = load_libraries()["device"]
    library.install()
    torch._register_device_module(DEVICE, DeviceModule(DEVICE, library))
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)

    vendor_package = sys.modules["torch_mlu"] = types.ModuleType("torch_mlu")  # The libraries ask whether it exists.
    vendor_package.__spec__ = importlib.machinery.ModuleSpec("torch_mlu", None)
    os.environ["DS_ACCELERATOR"] = DEVICE
    _lend_cpu_ops_to_deepspeed()


def _lend_cpu_ops_to_deepspeed():
    """DeepSpeed's ops for offload work on host memory, so those that it builds for the CPU serve here."""

    def cpu_ops():  # Not until DeepSpeed asks, which it does while it is being imported.
        return importlib.import_module("deepspeed.ops.op_builder.cpu")

    ops = sys.modules[f"deepspeed.ops.op_builder.{DEVICE}"] = types.ModuleType(f"deepspeed.ops.op_builder.{DEVICE}")
    ops.__dir__ = lambda: [name for name in dir(cpu_ops()) if name.endswith("Builder")]
    ops.__getattr__ = lambda name: getattr(cpu_ops() if name.endswith("Builder") else object(), name)
