"""What a file in a checkpoint is, by the name that the libraries give it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Literal

Kind = Literal["weights", "optimizer", "scheduler", "scaler", "random", "data order", "custom", "progress"]

_DEEPSPEED_FOLDER = r"(pytorch_model(_\d+)?|global_step\d+)/"
_PATTERNS: dict[Kind, str] = {
    "optimizer": rf"optimizer(_\d+)?(_rank\d+)?\.(bin|pt)|optimizer_\d+/.+|{_DEEPSPEED_FOLDER}(.*optim_states|offl).*"
    r"|[^/]*rank_[^/]*optim_states\.pt|offloaded_tensors/.+",
    "weights": r"(pytorch_model(_fsdp)?|model)(_\d+)?(_rank\d+|-\d+-of-\d+)?\.(bin|safetensors)(\.index\.json)?"
    rf"|([^/]+/)?adapter_model\.(bin|safetensors)|pytorch_model_fsdp_\d+/.+|{_DEEPSPEED_FOLDER}.+"
    r"|[^/]*[-_]model_states\.pt",
    "scheduler": r"scheduler(_\d+)?\.(bin|pt)",
    "scaler": r"scaler\.pt",
    "random": r"random_states_\d+\.pkl|rng_state(_\d+)?\.pth",
    "data order": r"(sampler|dl_state_dict)(_\d+)?\.bin|data_order_\d+\.pt|(length_grouping|global_batch)\.pt",
    "custom": r"custom_checkpoint_\d+\.pkl",
    "progress": r"trainer_state\.json|latest",
}
_KINDS = list(_PATTERNS)
_ANY_KIND = re.compile("|".join(f"(?P<kind{number}>{pattern})" for number, pattern in enumerate(_PATTERNS.values())))
_SPLIT_OR_FORMAT = re.compile(r"^pytorch_|(-\d+-of-\d+)?\.(bin|safetensors)(\.index\.json)?$")
_OWNER = re.compile(r"^(?:random_states_|rng_state_|data_order_|__)(\d+)[._]|(?<!mp_)rank[_-]?(\d+)")
_TENSOR_SUFFIXES = (".bin", ".ckpt", ".distcp", ".metadata", ".pkl", ".pt", ".pth", ".safetensors")

# Trainer and DeepSpeed resume without these.
OPTIONAL: tuple[Kind, ...] = ("optimizer", "scheduler", "scaler", "random", "data order")


def kind_of(name: str) -> Kind | None:
    """`None` for a file that a load does not need, or that a hook of the user's wrote. `name` is relative."""
    match = _ANY_KIND.fullmatch(name)
    return _KINDS[int(str(match.lastgroup).removeprefix("kind"))] if match else None


def owner_of(name: str) -> int | None:
    """The rank that a file is named after."""
    match = _OWNER.search(name.rpartition("/")[2])
    return int(match[1] or match[2]) if match else None


def is_state(name: str) -> bool:
    """Whether it holds training state, by the library's name for it or by its suffix."""
    return kind_of(name) is not None or name.endswith(_TENSOR_SUFFIXES)


def is_engine_file(name: str) -> bool:
    """Whether FSDP or DeepSpeed reads it. Beside theirs, Trainer saves weights that only `from_pretrained` reads."""
    return re.match(rf"pytorch_model_fsdp|{_DEEPSPEED_FOLDER}|.*model_states\.pt", name) is not None


def is_text(name: str) -> bool:
    """Whether it is one of the files that the libraries write with a plain `open`."""
    return name.endswith(".json") or name == "latest"


def is_other_form(name: str, of: str) -> bool:
    """Whether both hold one model's weights, in different formats or split differently."""
    return name != of and kind_of(name) == "weights" and _SPLIT_OR_FORMAT.sub("", name) == _SPLIT_OR_FORMAT.sub("", of)


def hides(name: str, others: Container[str]) -> bool:
    """Whether these are weights that the libraries would load in place of one of `others`."""
    match = re.fullmatch(r"(adapter_)?(model(?:_\d+)?)\.safetensors", name)
    return match is not None and f"{match[1] or 'pytorch_'}{match[2]}.bin" in others


def sharded_folders(folder: Path) -> Iterator[str]:
    """The distributed checkpoints that accelerate writes inside its own, found without a listing."""
    for stem in ("pytorch_model_fsdp", "optimizer"):
        yield from itertools.takewhile(
            lambda name: (folder / name).is_dir(), (f"{stem}_{n}" for n in itertools.count())
        )
