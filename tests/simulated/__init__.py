"""An accelerator for machines that have none. docs/testing.md says what it can show, and what it cannot.

accelerate, transformers, DeepSpeed and safetensors accept only the device names on their own lists. So this device
takes one of those, "mlu", and the libraries follow their paths for an accelerator with no change to them.
"""

import importlib.machinery
import importlib.util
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
    # FSDP1's ShardedTensor asks CUDA for the index, whatever its device is.
    torch.cuda.current_device = torch.get_device_module(DEVICE).current_device

    vendor_package = sys.modules["torch_mlu"] = types.ModuleType("torch_mlu")  # The libraries ask whether it exists.
    vendor_package.__spec__ = importlib.machinery.ModuleSpec("torch_mlu", None)
    os.environ["DS_ACCELERATOR"] = DEVICE
    sys.meta_path.insert(0, _CpuOpsForDeepSpeed())
    os.environ["USE_HUB_KERNELS"] = "0"  # transformers has none for this device, and would raise.


class _CpuOpsForDeepSpeed:
    """DeepSpeed's ops for offload work on host memory, so its builders for the CPU serve as this device's."""

    def find_spec(self, name, path, target=None):
        if name == f"deepspeed.ops.op_builder.{DEVICE}":
            return importlib.util.spec_from_file_location(name, os.path.join(path[0], "cpu", "__init__.py"))
