"""Three ways to keep a tensor: a digest to tell equal bits, a sketch to measure a gap, and the store for a replay."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import math
import pickle
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from safe_modules._check.records import NOTHING, SKETCH_SIDE, Box, Digest, Sketch, Span, Stored
from safe_modules._probes.models import is_dtensor
from safe_modules.fixes.training._item_count import WatchedCount

LOW_PRECISION = (torch.bfloat16, torch.float16)
_TALLY_UNIT = 4096


def local(tensor: Any) -> Tensor:
    """This rank's values, as a plain dense tensor. To read a watched count would be to use it."""
    if isinstance(tensor, WatchedCount):
        tensor = tensor.plain
    if is_dtensor(tensor):
        tensor = tensor._local_tensor
    if hasattr(tensor, "trigger_wait"):  # The result of a functional collective.
        tensor = tensor.trigger_wait()
    return tensor.detach().to_dense() if tensor.layout != torch.strided else tensor.detach()


@contextlib.contextmanager
def _memory_of(tensor: Tensor) -> Iterator[Any]:
    """Not through numpy, which torch does not need and which has no bfloat16."""
    tensor = local(tensor).cpu().contiguous()
    if tensor.nbytes and (not tensor.data_ptr() or tensor.untyped_storage().nbytes() < tensor.nbytes):
        raise ValueError(f"a {type(tensor).__name__} has no plain values to read")
    yield (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


def digest(tensor: Tensor) -> Digest:
    with _memory_of(tensor) as memory:
        return xxhash.xxh3_64_intdigest(memory)


def digest_of(values: Iterable[object]) -> Digest:
    return xxhash.xxh3_64_intdigest(repr(list(values)).encode())


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """What a model's arguments or outputs hold, each with the name of its own field."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from leaves(getattr(value, "__dict__", {}))
    else:
        yield name, value


def tensors_in(value: Any) -> list[tuple[str, Tensor]]:
    return [(name, leaf) for name, leaf in leaves(value) if isinstance(leaf, Tensor)]


def indices(runs: Iterable[Span]) -> Tensor:
    return torch.cat([torch.arange(*run, device="cpu") for run in (Span(0, 0), *runs)])


def sketch(values: Tensor, shape: tuple[int, ...], region: Span | Box | None = None) -> Sketch:
    """`left.T @ matrix @ right`, where the matrix is the whole tensor with zeros outside the region."""
    if not values.numel():
        return NOTHING
    cut = min(range(len(shape) + 1), key=lambda cut: math.prod(shape[:cut]) + math.prod(shape[cut:]))
    columns = math.prod(shape[cut:])
    left, right = _projection(math.prod(shape[:cut]), 1), _projection(columns, 2)
    values = (values.real + values.imag if values.is_complex() else values).float().flatten()
    if isinstance(region, Box):
        left = left[_flat_indices(shape[:cut], region.runs[:cut])]
        right = right[_flat_indices(shape[cut:], region.runs[cut:])]
    elif region is not None and values.numel() < math.prod(shape):
        values = torch.nn.functional.pad(values, (region.start % columns, -region.stop % columns))
        left = left[region.start // columns :][: len(values) // columns]
    matrix = values.view(len(left), len(right))
    return tuple((left.to(matrix.device).T @ matrix @ right.to(matrix.device)).flatten().tolist())


def _flat_indices(shape: tuple[int, ...], runs: tuple[tuple[Span, ...], ...]) -> Tensor:
    found = torch.zeros(1, dtype=torch.long, device="cpu")
    for size, dimension in zip(shape, runs, strict=True):
        found = (found[:, None] * size + indices(dimension)).flatten()
    return found


@functools.lru_cache(maxsize=64)
def _projection(length: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(length, SKETCH_SIDE, generator=generator, dtype=torch.float32, device="cpu")


class Store:
    """Files named for their content, so that replicas, and weights that do not change, are kept once."""

    def __init__(self, folder: Path, tally: Path | None = None) -> None:
        self._folder, self._tally, self.limit = folder / "store", tally or folder / "tally", math.inf
        self._folder.mkdir(exist_ok=True)

    def put(self, tensor: Tensor) -> str:
        tensor = local(tensor)
        with _memory_of(tensor) as memory:
            return self.put_bytes(memory, "-".join(map(str, [tensor.dtype, *tensor.shape])))

    def put_bytes(self, data: Any, kind: str) -> str:
        key = f"{xxhash.xxh3_64_hexdigest(data)}-{kind}"
        with contextlib.suppress(FileExistsError), (self._folder / key).open("xb") as file:
            try:
                self._claim(len(data))
            except MemoryError:
                (self._folder / key).unlink()
                raise
            file.write(data)
        return key

    def _claim(self, size: int) -> None:
        """A command's ranks share the limit. Each lengthens one file by a byte for every 4 KB that it keeps."""
        with self._tally.open("ab", buffering=0) as tally:
            tally.write(bytes(size // _TALLY_UNIT))
            if tally.tell() * _TALLY_UNIT > self.limit:
                raise MemoryError(f"a step's weights and outputs take more than {self.limit / 1e9:.3g} GB to keep")

    def get(self, key: str) -> Tensor:
        _, name, *sizes = key.split("-")
        dtype, shape = getattr(torch, name.removeprefix("torch.")), [int(size) for size in sizes]
        if not math.prod(shape):
            return torch.empty(shape, dtype=dtype)
        return torch.from_file(str(self._folder / key), size=math.prod(shape), dtype=dtype).view(shape)

    def whole(self, pieces: Sequence[Stored]) -> Tensor:
        shape, first = pieces[0].layout.shape, self.get(pieces[0].key)
        if first.numel() == math.prod(shape):
            return first.view(shape)
        whole, filled = first.new_zeros(shape), 0
        for key, layout in pieces:
            filled += (values := self.get(key)).numel()
            if isinstance(layout.region, Span):
                whole.view(-1)[slice(*layout.region)] = values.flatten()
            elif values.numel():
                whole[torch.meshgrid(*map(indices, layout.region.runs), indexing="ij")] = values
        if filled != whole.numel():
            raise ValueError("the ranks' shards do not make up a whole parameter")
        return whole

    def get_bytes(self, key: str) -> bytes:
        return (self._folder / key).read_bytes()


def random_states(device: torch.device) -> dict[str, bytes]:
    """Of the generators that a model may draw from without being given one."""
    states: dict[str, Any] = {"torch": torch.get_rng_state(), "python": random.getstate()}
    if device.type != "cpu":
        states["device"] = torch.get_device_module(device).get_rng_state(device)
    if numpy := sys.modules.get("numpy.random"):
        states["numpy"] = numpy.get_state()
    for name in states.keys() & {"torch", "device"}:
        with _memory_of(states[name]) as memory:
            states[name] = bytes(memory)
    return {name: pickle.dumps(state) for name, state in states.items()}


def set_random_states(states: dict[str, bytes], device: torch.device) -> None:
    for name, state in ((name, pickle.loads(state)) for name, state in states.items()):
        if name == "python":
            random.setstate(state)
        elif name == "numpy":
            __import__("numpy.random").random.set_state(state)
        elif name == "torch":
            torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        else:
            torch.get_device_module(device).set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8), device)


def drawn(before: dict[str, bytes], after: dict[str, bytes]) -> Digest | None:
    """A digest of the generators that have moved, if any has."""
    moved = b"".join(before[name] + after[name] for name in sorted(before) if before[name] != after[name])
    return xxhash.xxh3_64_intdigest(moved) if moved else None
