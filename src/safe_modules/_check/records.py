"""What a rank writes down as it trains, and what it is told. It needs no torch.

Teams keep recordings, so these classes and their fields are a format: see `encoding`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from safe_modules._probes.deadlock import Collective, Wait

Digest = int
Ranks = tuple[int, ...]
Sketch = tuple[float, ...]
"""A few seeded projections of a tensor. They are linear, so the shards' sketches add up to the whole tensor's."""

SKETCH_SIDE = 8
NOTHING: Sketch = (0.0,) * SKETCH_SIDE**2

REPLAYED_STEPS = 2
"""The second shows what the first leaves behind, and adapters that start at zero have no gradient before it."""

COUNT = "num_items_in_batch"

GRAPHED = "CUDA graph"
"""A fact: a backward pass or a step was captured, and so cannot be followed when it is replayed."""

INEXACT_RESUME = ("ignore_data_skip", "save_only_model")
"""Trainer's settings by which a script asks for less than an exact resume."""

FOLDER_VARIABLE = "_SAFE_MODULES_CHECK"
"""Names the folder of a run. It holds `orders`, the traces, and the tensors for the replay."""

OUTSIDE = "outside"
"""In a run's folder, a file that only a process outside the run's overlay finds to have content."""

REFUSED = "refused"
"""In a run's folder, the names of the programs that were kept from starting or running a process out of reach."""

REAPER_VARIABLE = "_SAFE_MODULES_REAPER"
"""The id of the command's parent process."""


@dataclass(frozen=True)
class Orders:
    """The supervisor replaces these while the job runs."""

    limit: int
    """A rank waits once it has taken this many steps."""

    seed: int
    replay_bytes: int | None = None
    """The memory that a replay may take. With `None`, nothing is kept for one."""

    cuts_epochs: bool = False
    forces_save: bool = False
    takes_snapshots: bool = False
    snapshot_taken: int = -1
    """The last `Pause` that the ranks may go on from."""

    store_in: str = ""
    """The folder for the replay's tensors, if other runs share it."""


class Span(NamedTuple):
    """Elements of the flattened parameter."""

    start: int
    stop: int


class Box(NamedTuple):
    """For each dimension, the runs of indices that a shard holds."""

    runs: tuple[tuple[Span, ...], ...]


class Layout(NamedTuple):
    """Where one parameter of the unwrapped model lies, as one rank sees it."""

    shape: tuple[int, ...]
    region: Span | Box
    team: Ranks
    """The ranks whose shards make up one whole copy."""

    library: str = ""
    replicas: Ranks = ()
    """The ranks on which the library says that this shard is the same."""

    peers: Ranks = ()
    """The ranks whose batches its gradient stands for."""

    same_batch: Ranks = ()
    """Its tensor-parallel group."""


class Share(NamedTuple):
    """One rank's part of a gradient."""

    team: Ranks
    sketch: Sketch


class Stored(NamedTuple):
    key: str
    layout: Layout


@dataclass
class Hello:
    rank: int
    world_size: int
    python: str
    path: list[str]
    folder: str


@dataclass
class Layouts:
    """Those that are new, or have changed."""

    by_name: dict[str, Layout]


@dataclass
class Recording:
    """All that it takes to make a call again."""

    key: str
    weights: dict[str, Stored]
    casts: bool
    """The library casts the weights for the call, as FSDP's mixed precision does."""

    has_count: bool
    doubts: dict[str, str]
    """Why a replay may not give this parameter's gradient."""

    rounds_products: bool = False
    """It multiplies float32 in less, as TF32 does."""

    outputs: dict[int, tuple[tuple[int, ...], Sketch]] = field(default_factory=dict)
    begins_gathered: bool = True
    """An earlier call has left a whole copy of some sharded weights."""


@dataclass
class Call:
    """A call of a model with gradients on, from outside any other."""

    model: str
    inputs: Digest | None
    random_state: Digest | None = None
    """Only if the call drew from it."""

    unsynced: str = ""
    """Why DDP will not average this call's gradients: "no_sync" or "bypassed"."""

    is_from_transformers: bool = False
    has_input_gradient: bool = False
    keeps_rows: bool = False
    """Its output has a row for each row of the input, so it has not taken a share of them."""

    common_output: Digest | None = None
    """Of that output, under tensor parallelism."""

    recording: Recording | None = None
    examples: tuple[Digest, ...] = ()
    """One for each of the inputs' first rows."""

    is_in_eval: bool = False
    """It has dropout or batch norm, and they are off."""

    evaluations: int = 0
    """How many calls without gradients came before."""


@dataclass
class SecondCall:
    """Of a sharded model that is not trained."""

    call: Call
    steps: int
    low_precision: str


@dataclass
class Backward:
    line: str
    loss: float | None
    divisors: tuple[float, ...] | None
    """If the loss is a mean: the numbers by which that was then divided."""

    weights: Digest
    """Of a sample."""

    moment: int
    """How many steps have been taken, or skipped by a loss scaler."""

    callers: Digest = 0
    """Of every line on the stack, since one helper may serve two purposes."""

    output_gradients: dict[int, dict[int, str]] = field(default_factory=dict)
    """By the call's index, and then the output's: the key of what the loss sent to it."""

    loss_weights: dict[int, float] = field(default_factory=dict)
    """By the call's index, where all that was sent went to an output named `loss`."""

    doubts: dict[str | None, str] = field(default_factory=dict)
    """Why a replay may not give this parameter's gradient. `None` stands for all of them."""

    has_own_backward: bool = False
    """A model has an autograd function of the script's, which may communicate, or read state that was not copied."""

    low_precision: str = ""
    gradients: dict[str, Share] | None = None
    draws: bool = False
    """It left a random generator in another state."""


@dataclass
class Usage:
    """What had become of the gradients, by parameter, when an optimizer took them."""

    since: dict[str, int] = field(default_factory=dict)
    """The first backward pass that the gradient should hold."""

    factors: dict[str, float] = field(default_factory=dict)
    """What it was multiplied by after the last backward pass, as in clipping."""

    edited: set[str] = field(default_factory=set)
    """Changed by the script in any other way."""

    reused: set[str] = field(default_factory=set)
    wiped: set[str] = field(default_factory=set)
    discarded: set[int] = field(default_factory=set)
    """Backward passes whose gradients were cleared before this step."""


@dataclass
class Coverage:
    """How the optimizers' tensors match the models' parameters."""

    held: int
    unheld: dict[str, tuple[int, ...]]
    """The shapes of parameters that get a gradient and are in no optimizer."""

    orphans: list[tuple[int, ...]]
    """The shapes of this optimizer's tensors that are in no model, and have no gradient."""

    doubled: list[str]


@dataclass
class Clip:
    line: str
    limit: float
    before: dict[str, float]
    after: dict[str, float] = field(default_factory=dict)
    """The squared norms of this rank's shards."""

    loss_scale: float = 0.0
    """If a scaler unscaled the gradients only afterwards."""

    is_whole: bool = True
    """It was given no tensor that is outside the models."""


@dataclass
class Stepped:
    """This rank's part of one parameter, through one step."""

    group: str
    own: str
    """The keys of its group's settings, and of its own flags and state."""

    device: str
    form: str
    """As the optimizer has it: "flat", "DTensor", or "" for whole."""

    before: Stored
    doubt: str
    gradient: Stored | None = None
    after: Stored | None = None


@dataclass
class StepRecording:
    """All that it takes to make a step again, on a sample of the parameters."""

    optimizer: str
    parameters: dict[str, Stepped]
    is_whole: bool
    engines_limit: float | None
    """The clip of the DeepSpeed engine, if there is one."""


@dataclass
class Update:
    """One step of one optimizer. A script that has none gets one of these for each change of its weights."""

    optimizer: int | None
    line: str
    weights: dict[str, Digest]
    """This rank's shards, before the step. Frozen ones are there only the first time."""

    is_seeded: bool = True
    rates: tuple[float, ...] = ()
    state: dict[str, Digest] = field(default_factory=dict)
    before: Digest = 0
    after: Digest = 0
    """Of the tensors that the optimizer holds, which under ZeRO are the master weights."""

    gradient: Digest = 0
    gradient_marks: Sketch = ()
    """One number for each tensor, to tell rounding from a real difference."""

    is_low_precision: bool = False
    share_moved: float | None = None
    """Of a sample of the half-precision weights that have a gradient."""

    usage: Usage = field(default_factory=Usage)
    coverage: Coverage | None = None
    gradients: dict[str, Share] | None = None
    recording: StepRecording | None = None
    clips: list[Clip] = field(default_factory=list)
    loose: dict[str, Digest] = field(default_factory=dict)
    """The optimizer's tensors that are in no model, before the step."""

    not_finite: list[str] = field(default_factory=list)
    """The weights that held a NaN before the step."""

    has_gradient: bool = False
    active: set[str] = field(default_factory=set)
    idle: set[str] = field(default_factory=set)
    """Of the parameters that had never had a gradient other than zero: those that have one now, and the rest."""


@dataclass
class Epoch:
    """A shuffling `DistributedSampler` began a pass, and the model then trained."""

    sampler: int
    seed: int
    epoch: int
    replicas: int
    rank: int


@dataclass
class Save:
    line: str
    path: str
    time: float
    has_optimizer: bool = False
    forced: str = ""
    """The Trainer's own `save_strategy`, if we asked for this save."""

    absolute: str = ""
    is_whole: bool = False
    """The file is a checkpoint by itself."""


@dataclass
class Moved:
    """A file or folder was renamed, after a save."""

    source: str
    target: str


@dataclass
class Sent:
    """The rank sends activations or their gradients to this one, as a pipeline's stage does."""

    rank: int


@dataclass
class Load:
    modified: float
    """The file's time, which tells a checkpoint from data that was cached before training."""


@dataclass
class Pause:
    """The rank waits for a copy of the files, after this many updates."""

    updates: int


@dataclass
class Fact:
    """Something about the job that a judge must allow for, such as "local SGD"."""

    name: str


@dataclass
class Waiting:
    """The rank's unfinished collectives have not changed for a while. With none, it has moved on."""

    wait: Wait = field(default_factory=Wait)
    line: str = ""

    @property
    def collectives(self) -> tuple[Collective, ...]:
        return self.wait.collectives


@dataclass
class Parked:
    steps: int


@dataclass
class Fired:
    ids: frozenset[str]


@dataclass
class Trouble:
    """Something could not be observed. The job goes on."""

    topic: str
    reason: str


@dataclass
class Failed:
    traceback: str
    line: str
    time: float


@dataclass
class Ended:
    pass


@dataclass
class Ending:
    """How one node's or task's part of a recording ended."""

    limit: int
    ran_to_its_end: bool = False
    is_deadlocked: bool = False
    has_timed_out: bool = False
    error: str = ""
    output: str = ""
