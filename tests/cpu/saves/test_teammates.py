"""Several users take turns to save into one folder, and some of their saves are interrupted."""

import contextlib
import ctypes
import errno
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed.checkpoint as dcp

from safe_modules.fixes._repro import Warnings
from scenarios import patched, stock
from scenarios.saves.accidents import refuse
from scenarios.saves.users import ACL, DEFAULT_ACL, OWNER, TEAMMATE, acl_for_the_teammate, needs_root, small_job

pytestmark = needs_root
ROOT, TEAM, STRANGER = 0, 3456, 4567
CAP_CHOWN, CAP_DAC_OVERRIDE = 0, 1


class Turn(NamedTuple):
    user: int
    stops: str | None = None
    """"early", before any file is written, or "late", after the weights."""

    umask: int = 0o002


@contextlib.contextmanager
def _acting_as(user, umask=0o002):
    """All have the same primary group, as on many clusters."""
    os.setresgid(TEAM, TEAM, 0)
    os.setresuid(user, user, 0)
    before = os.umask(umask)
    try:
        yield
    finally:
        os.umask(before)
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)


def _drop(capability):
    """As `docker run --cap-drop` does."""
    libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    for effective_or_permitted in (0, 1):
        sets[effective_or_permitted] &= ~(1 << capability)
    assert libc.capset(header, sets) == 0


def _share_by_list(folder):
    """The list does not name the owner."""
    for name in (ACL, DEFAULT_ACL):
        os.setxattr(folder, name, acl_for_the_teammate())


def _share_by_group(folder):
    os.chown(folder, OWNER, TEAM)
    folder.chmod(0o2775)


class _Job:
    """It saves a number as its bias, and in a hook's file if `hooks_bytes` is given."""

    def __init__(self, root, safe_serialization=False, hooks_bytes=0):
        self.accelerator, self._model = small_job()
        self.accelerator.register_for_checkpointing(self)
        self.accelerator.register_save_state_pre_hook(self._before_the_files)
        self._safe_serialization, self._hooks_bytes, self._stops = safe_serialization, hooks_bytes, None
        os.chmod(root, 0o755)
        for _ in range(2):  # Other users may be unable to read the modules that a save and a load import.
            self.accelerator.load_state(self.accelerator.save_state(f"{root}/first", safe_serialization))
        self.folder, self.warnings = Path(root, "shared"), Warnings()
        self.folder.mkdir()
        os.chown(self.folder, OWNER, OWNER)

    def _before_the_files(self, models, weights, folder):
        if self._stops == "early":
            raise InterruptedError
        if self._hooks_bytes:
            torch.save(self._model.bias.detach().repeat(self._hooks_bytes // 4), f"{folder}/average.pt")

    def state_dict(self):
        if self._stops == "late":
            raise InterruptedError
        return {}

    def load_state_dict(self, state):
        pass

    def save(self, number, turn):
        torch.nn.init.constant_(self._model.bias, number)
        self._stops = turn.stops
        outcome = pytest.raises(InterruptedError) if turn.stops else contextlib.nullcontext()
        with _acting_as(turn.user, turn.umask), outcome:
            self.accelerator.save_state(self.folder, self._safe_serialization)

    def load(self, user):
        torch.nn.init.constant_(self._model.bias, -1)
        with _acting_as(user):
            self.accelerator.load_state(self.folder)
        return self._model.bias.item()


@contextlib.contextmanager
def _job(**options):
    with tempfile.TemporaryDirectory() as root:  # Other users cannot enter pytest's folders.
        yield _Job(root, **options)


def _take_turns(device, share, turns):
    """Returns the turn that the owner and the teammate then load, and the warnings. The owner empties the folder."""
    with _job() as job:
        share(job.folder)
        for number, turn in enumerate(turns):
            job.save(number, turn)
        loaded = {job.load(user) for user in (OWNER, TEAMMATE)}
        with _acting_as(OWNER):
            for entry in job.folder.iterdir():
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    return loaded, job.warnings.text


@pytest.mark.parametrize("users", [(OWNER, TEAMMATE), (OWNER, TEAMMATE, OWNER)])
def test_a_teammates_save_does_not_lock_the_owner_out(users):
    for launch in (stock, patched):
        assert launch(_take_turns, 1, "cpu", _share_by_list, [*map(Turn, users)]) == [({len(users) - 1}, "")]


INTERRUPTED = {
    "the teammate": [Turn(OWNER), Turn(TEAMMATE, "late")],
    "the owner, after the teammate": [Turn(OWNER), Turn(TEAMMATE), Turn(OWNER, "late")],
    "the owner and then the teammate": [Turn(OWNER), Turn(OWNER, "early"), Turn(TEAMMATE, "late")],
    "a private teammate, and later the owner": [
        Turn(OWNER),
        Turn(TEAMMATE, "late", 0o077),
        Turn(OWNER),
        Turn(OWNER, "late"),
    ],
    "root, and later the owner": [Turn(OWNER), Turn(ROOT, "late", 0o022), Turn(OWNER), Turn(OWNER, "late")],
    "a private root": [Turn(OWNER), Turn(ROOT, "late", 0o077)],
}


@pytest.mark.parametrize("share", [_share_by_list, _share_by_group])
@pytest.mark.parametrize("who", INTERRUPTED)
def test_an_interrupted_save_leaves_everyone_the_one_before(who, share):
    turns = INTERRUPTED[who]
    ((loaded, log),) = patched(_take_turns, 1, "cpu", share, turns)
    assert loaded == {max(number for number, turn in enumerate(turns) if not turn.stops)}
    assert "did not finish" in log and "not crash-safe" not in log and "nothing is checked" not in log


def _save_over_files_of_another_group(device):
    with _job() as job:
        job.save(0, Turn(OWNER))
        for file in job.folder.iterdir():
            os.chown(file, -1, TEAM + 1)
        job.save(1, Turn(OWNER))
        job.save(2, Turn(OWNER, "late"))
        return job.load(TEAMMATE), "nothing is checked" in job.warnings.text


def test_what_everyone_could_read_is_open_to_the_savers_group():
    assert patched(_save_over_files_of_another_group, 1, "cpu") == [(1, False)]


def _hooks_file_after_an_interruption(device):
    with _job(hooks_bytes=33 << 20) as job:  # Too large to be copied on the chance that it is written in place.
        _share_by_group(job.folder)
        job.save(0, Turn(OWNER))
        (job.folder / "safe_modules_manifest.json").unlink()
        job.save(1, Turn(TEAMMATE, "late"))
        return torch.load(job.folder / ".safe_modules_previous" / "average.pt").unique().tolist()


def test_a_hooks_large_file_from_an_unpatched_save_survives_a_teammates():
    assert patched(_hooks_file_after_an_interruption, 1, "cpu") == [[0]]


def _links_to_weights_not_yet_written(device):
    with _job(safe_serialization=True) as job:
        _share_by_group(job.folder)
        job.save(0, Turn(OWNER))
        (weights := job.folder / "model.safetensors").chmod(0o664)
        job.save(1, Turn(TEAMMATE, "early"))
        return weights.stat().st_nlink


def test_a_teammates_file_takes_no_room_until_it_is_written_in_place():
    """safetensors never does so since 0.8, and a copy would make three versions."""
    assert patched(_links_to_weights_not_yet_written, 1, "cpu") == [2]


def _load_with_a_private_manifest(device):
    with _job() as job:
        job.save(0, Turn(OWNER))
        (job.folder / "safe_modules_manifest.json").chmod(0o600)
        return job.load(TEAMMATE), "may not be read by this user" in job.warnings.text


def test_a_manifest_that_may_not_be_read_is_a_warning():
    assert patched(_load_with_a_private_manifest, 1, "cpu") == [(0, True)]


def _save_beside_a_closed_previous_checkpoint(device):
    with _job() as job:
        job.save(0, Turn(OWNER))
        job.save(1, Turn(ROOT, "late"))
        os.chown(previous := job.folder / ".safe_modules_previous", ROOT, ROOT)
        previous.chmod(0o700)  # As release 0.2.0 left it.
        job.save(2, Turn(OWNER))
        return job.load(OWNER)


def test_a_previous_checkpoint_that_is_closed_to_the_owner_stops_no_save_or_load():
    assert patched(_save_beside_a_closed_previous_checkpoint, 1, "cpu") == [2]


def _interrupt_a_teammate(device, accident):
    with _job() as job:
        _share_by_group(job.folder)
        job.save(0, Turn(OWNER))
        accident(job)
        job.save(1, Turn(TEAMMATE, "late"))
        return job.load(OWNER)


def _mount_without_modes(job):
    os.chmod = refuse(errno.EPERM)


def _faster_rank(job):
    """It copies the weights too, and begins to write them while this rank is still copying."""
    copyfile, weights = shutil.copyfile, job.folder / "pytorch_model.bin"

    def overtaken(source, target, **options):
        if Path(source).samefile(weights):
            os.replace(copyfile(source, f"{target}.faster"), source)
            weights.write_bytes(b"")
            source = weights
        return copyfile(source, target, **options)

    shutil.copyfile = overtaken


@pytest.mark.parametrize("accident", [_mount_without_modes, _faster_rank])
def test_the_copy_of_a_teammates_file_is_whole(accident):
    assert patched(_interrupt_a_teammate, 1, "cpu", accident) == [0]


def _owner_of_a_file_in_a_large_subfolder(device):
    with _job() as job:
        _share_by_group(job.folder)
        job.save(0, Turn(OWNER))
        with _acting_as(OWNER):
            (samples := job.folder / "samples").mkdir()
            for number in range(100):  # So many that the previous checkpoint only points at the subfolder.
                torch.save(number, samples / f"{number}.pt")
        job.accelerator.register_save_state_pre_hook(lambda *_: torch.save(-1, samples / "0.pt"))
        job.save(1, Turn(TEAMMATE))
        return (samples / "0.pt").stat().st_uid


def test_a_file_that_was_not_set_aside_stays_its_owners():
    assert patched(_owner_of_a_file_in_a_large_subfolder, 1, "cpu") == [OWNER]


def _readers_of_shards(device, mode):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        dcp.save({"weight": torch.zeros(3)}, checkpoint_id=folder)
        for shard in Path(folder).glob("*.distcp"):
            os.chown(shard, OWNER, OWNER)
            shard.chmod(mode)
        _drop(CAP_CHOWN)
        dcp.save({"weight": torch.ones(3)}, checkpoint_id=folder)
        (shard,), readers = Path(folder).glob("*.distcp"), []
        for user in (OWNER, STRANGER):
            with _acting_as(user):
                readers += [user] * os.access(shard, os.R_OK)
        return readers


@pytest.mark.parametrize("mode", [0o600, 0o640])
def test_private_shards_that_cannot_be_given_back_stay_open_to_their_owner_alone(mode):
    assert patched(_readers_of_shards, 1, "cpu", mode) == stock(_readers_of_shards, 1, "cpu", mode) == [[OWNER]]


def _save_over_private_metadata(device):
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):  # Other users may be unable to read the modules that a save and a load import.
            dcp.save(state := {"weight": torch.zeros(3)}, checkpoint_id=folder)
            dcp.load(state, checkpoint_id=folder)
        for path in (Path(folder), *Path(folder).iterdir()):
            path.chmod(0o777 if path.is_dir() else 0o600 if path.name == ".metadata" else 0o666)
        with _acting_as(TEAMMATE):
            dcp.save({"weight": torch.ones(3)}, checkpoint_id=folder)
            dcp.load(state, checkpoint_id=folder)
        return state["weight"].tolist(), len(list(Path(folder).glob("*.distcp")))


@pytest.mark.parametrize("launch", [stock, patched])
def test_dcp_replaces_metadata_that_it_may_not_read(launch):
    assert launch(_save_over_private_metadata, 1, "cpu") == [([1.0] * 3, 1)]


def _save_as_a_root_that_modes_bind(device):
    with _job() as job:
        job.folder.chmod(0o777)
        _drop(CAP_DAC_OVERRIDE)
        for number, stops in enumerate([None, None, "late"]):
            job.save(number, Turn(ROOT, stops, 0o022))
        return job.load(ROOT), "not crash-safe" in job.warnings.text


def test_a_root_that_modes_bind_does_not_shut_itself_out():
    assert patched(_save_as_a_root_that_modes_bind, 1, "cpu") == [(1, False)]
