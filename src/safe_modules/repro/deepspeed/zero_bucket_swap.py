"""Under `overlap_comm`, ZeRO-2 never refills the buffer whose reduction it started last.

On a GPU that reduction runs on another stream, which nothing waits for until the next one starts. CPU ranks have no
race to lose, but they show the order of the writes.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from safe_modules.repro import Outcome
from safe_modules.repro._branching import Towers
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._towers import Job, initialize


class _EarlyWrites(TorchDispatchMode):
    def __init__(self, optimizer: Any) -> None:
        super().__init__()
        self.count = 0
        self._in_flight: int | None = None
        self._average, optimizer.average_tensor = optimizer.average_tensor, self._start_reduction

    def _start_reduction(self, buffer: Tensor, *args: Any, **kwargs: Any) -> None:
        self._in_flight = None
        self._average(buffer, *args, **kwargs)
        self._in_flight = buffer.untyped_storage().data_ptr()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.__name__ == "copy_.default":
            self.count += args[0].untyped_storage().data_ptr() == self._in_flight
        return operator(*args, **kwargs or {})


def early_writes(device: str, routes: tuple[str, ...], bucket_size: int = 80) -> int:
    engine = initialize(Towers(), Job({"stage": 2, "overlap_comm": True, "reduce_bucket_size": bucket_size}, []))
    loss = engine(0, dist.get_rank(), routes[dist.get_rank()])
    with _EarlyWrites(engine.optimizer) as writes:
        engine.backward(loss)
    return writes.count


def check(device: str) -> Outcome:
    count = sum(on_ranks(early_writes, 2, device, ("abc", "abc")))
    return Outcome(not count, f"{count} gradients were written into a buffer that was being reduced")
