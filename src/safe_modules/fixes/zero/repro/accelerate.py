import torch
from accelerate import Accelerator, DeepSpeedPlugin
from torch import nn

from safe_modules.fixes._repro import Outcome, Warnings, stands_on
from safe_modules.fixes._repro.ranks import on_ranks, random_tensor
from safe_modules.fixes.zero.repro.jobs import start_deepspeed
from safe_modules.fixes.zero.repro.towers import ZERO_2
from safe_modules.testing import enable_cpu_fsdp


def step(device: str, configured: float, max_norm: float) -> tuple[float, str]:
    """Returns the update's norm, and the warnings."""
    start_deepspeed()
    if device == "cpu":
        enable_cpu_fsdp()  # Or accelerate takes each CPU rank for a job of its own.
    zero = {"stage": 2, "reduce_bucket_size": 10_000}
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": configured, "zero_optimization": zero}
    accelerator, layer = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config)), nn.Linear(4, 4, bias=False)
    model, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), lr=1.0))
    before, warnings = layer.weight.detach().clone(), Warnings("accelerate")
    accelerator.backward(model(random_tensor(2, 4, seed=0, device=device)).sum())
    accelerator.clip_grad_norm_(model.parameters(), max_norm)
    optimizer.step()
    return float((layer.weight.detach() - before).norm()), warnings.text


@stands_on(ZERO_2)
def deepspeed_clip(device: str) -> Outcome:
    """Under DeepSpeed, `accelerator.clip_grad_norm_` limits the update, or a warning names the setting that does."""
    norm, warnings = on_ranks(step, 2, device, 0.0, 0.05)[0]
    is_told = "gradient_clipping" in warnings
    return Outcome(norm < 0.051 or is_told, f"an update of {norm:.2f}, with a limit of 0.05; warned: {is_told}")
