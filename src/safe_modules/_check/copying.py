"""Pickles a call of a model as it would be in one process: no wrappers, none of the parallel libraries' hooks or state.

Parameters go by name, so that the replay can put whole ones in place of this rank's shards.
"""

from __future__ import annotations

import collections
import copyreg
import importlib
import io
import itertools
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from safe_modules._check.tensors import Store, local
from safe_modules._probes.models import is_a, is_dtensor, unwrapped
from safe_modules._runtime.functions import home_of, layers

_PARALLEL_LIBRARIES = (
    "accelerate",
    "deepspeed",
    "safe_modules",
    "torch._C._distributed",
    "torch.distributed",
    "torch.nn.parallel",
    "transformers.distributed",
    "transformers.integrations.tensor_parallel",
)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_NEVER_COPIED = (weakref.ref, threading.Thread, io.IOBase, itertools.cycle, itertools.chain, enumerate, zip, map)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_UNUSED_HOOKS = (
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


@dataclass
class Invocation:
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device
    random_states: dict[str, bytes]


@dataclass
class _Named:
    name: str
    requires_grad: bool
    device: str


def is_a_parallel_librarys(value: Any) -> bool:
    return any(_is_parallel(home_of(each)) for each in layers(value))


def _is_parallel(module: str | None) -> bool:
    return (module or "").startswith(_PARALLEL_LIBRARIES) and not (module or "").startswith(__name__)


def dumps(
    invocation: Any,
    store: Store,
    parameters: dict[tuple[int, str], Any] | None = None,
    drops: Callable[[object], bool] = lambda value: False,
) -> bytes:
    """`parameters` has the model's, by a module's id and an attribute. What it `drops` comes back as `None`."""
    by_module: dict[int, dict[str, _Named]] = collections.defaultdict(dict)
    by_tensor: dict[int, _Named] = {}
    for (module_id, attribute), parameter in (parameters or {}).items():
        # FSDP and ZeRO may keep their shards off the device that they compute on.
        device = invocation.device if len(parameter.layout.team) > 1 else parameter.weights.device
        named = _Named(parameter.name, parameter.holder.requires_grad, str(device))
        by_module[module_id][attribute] = by_tensor[id(parameter.holder)] = named

    numbers: dict[int, int] = {}  # Equal tensors share a key, but must not become one object.

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if type(value) is _Named or id(value) in by_tensor:
                named = by_tensor.get(id(value), value)
                return "parameter", named.name, named.requires_grad, named.device
            if type(value) not in weakref.ProxyTypes and drops(value):
                return "tensor", "", "", False
            if type(value) in weakref.ProxyTypes or not isinstance(value, Tensor):
                return None
            if is_dtensor(value) and local(value).shape != value.shape:
                raise NotImplementedError("an input or a buffer is itself sharded")
            values = local(value)
            is_freed = values.is_meta or values.untyped_storage().nbytes() < min(values.nbytes, 1)
            number = numbers.setdefault(id(value), len(numbers))
            return "tensor", "" if is_freed else store.put(values), str(values.device), value.requires_grad, number

        def reducer_override(self, value: Any) -> Any:
            if type(value) in weakref.ProxyTypes:  # It would pass for the object that it stands for.
                return _same, (None,)
            if isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
                raise NotImplementedError("the model holds TorchScript, which cannot be copied for a replay")
            if isinstance(value, nn.Module):
                if (inner := unwrapped(value)) is not value:
                    return _same, (inner,)
                state = _state(value, by_module[id(value)])
                return object.__new__, (_own_class(value),), state, None, None, _set_state
            is_state = not isinstance(value, type | types.FunctionType) and _is_parallel(type(value).__module__)
            if is_state or isinstance(value, _NEVER_COPIED) or is_a(value, "tqdm.std.tqdm"):
                return _same, (None,)
            if type(value) in _LOCKS:
                return threading.RLock, ()
            reduced = super().reducer_override(value)
            if reduced is NotImplemented and type(value) not in self.dispatch_table and _is_a_live_handle(value):
                return _same, (None,)
            is_by_value = reduced is not NotImplemented and isinstance(value, types.FunctionType)
            return _reduce_closure(value) if is_by_value and _is_installed(value) else reduced

    Pickler(file := io.BytesIO()).dump(invocation)
    return file.getvalue()


def loads(data: bytes, tensor: Callable[[str, str, bool], Any], parameter: Any = None) -> Any:
    """`parameter` is called with a name, `requires_grad` and a device."""
    made: dict[Any, Any] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            if key not in made:
                made[key] = parameter(*key[1:]) if key[0] == "parameter" else tensor(*key[1:4])
            return made[key]

    return Unpickler(io.BytesIO(data)).load()


def _is_a_live_handle(value: Any) -> bool:
    """Such as an autograd node, a stream or a socket. A forward that needs one then fails in the replay."""
    if isinstance(value, type | types.FunctionType) or type(value) in copyreg.dispatch_table:
        return False
    try:
        value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    except (TypeError, RuntimeError, NotImplementedError, pickle.PicklingError):
        return True
    return False


def _is_installed(function: types.FunctionType) -> bool:
    home = getattr(sys.modules.get(function.__globals__.get("__name__", "")), "__dict__", None)
    return home is function.__globals__ and "-packages" in function.__code__.co_filename


def _reduce_closure(function: types.FunctionType) -> tuple[Any, ...]:
    """cloudpickle would copy the globals of a library's closure, which must stay those of its module."""
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    state = cells, function.__defaults__, function.__kwdefaults__, vars(function)
    return _new_closure, (function.__globals__["__name__"], function.__code__), state, None, None, _fill_closure


def _new_closure(module: str, code: types.CodeType) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def _fill_closure(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    values, function.__defaults__, function.__kwdefaults__, attributes = state
    vars(function).update(attributes)
    for cell, value in zip(function.__closure__ or (), values, strict=True):
        cell.cell_contents = value


def _own_class(module: nn.Module) -> type:
    """FSDP2 and parametrizations each put a class of their own in front. A drop-in of ours is the script's choice."""
    kind = parametrize.type_before_parametrizations(module)
    return next(each for each in kind.__mro__ if not each.__module__.startswith("torch.distributed"))


def _state(module: nn.Module, parameters: dict[str, _Named]) -> dict[str, Any]:
    state = {name: value for name, value in vars(module).items() if name not in parameters}
    state["_parameters"] = {name: None for name, value in module._parameters.items() if value is None} | parameters
    state.pop("_compiled_call_impl", None)
    for name in _HOOKS:
        kept = ((key, hook) for key, hook in state[name].items() if not is_a_parallel_librarys(hook))
        state[name] = collections.OrderedDict(kept)
    state |= {name: collections.OrderedDict() for name in _UNUSED_HOOKS}
    # Such as a `forward` that moves the inputs between ranks, or that accelerate has wrapped in autocast.
    for name, value in list(state.items()):
        is_method = callable(getattr(type(module), name, None)) or name == "_original_forward"
        if is_method and callable(value) and (is_a_parallel_librarys(value) or "_original_forward" in vars(module)):
            del state[name]
    # What accelerate wrapped may be a `forward` that the script, or TRL, had put on the instance.
    inner = vars(module).get("_original_forward")
    if inner and not is_a_parallel_librarys(inner) and getattr(inner, "__func__", None) is not type(module).forward:
        state["forward"] = inner
    return state


def _set_state(module: nn.Module, state: dict[str, Any]) -> None:
    vars(module).update(state)
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()
    if isinstance(found := module._modules.get("parametrizations"), nn.ModuleDict):
        parametrize._inject_new_class(module)
        for name in found:
            parametrize._inject_property(module, name)


def _same(value: Any) -> Any:
    return value
