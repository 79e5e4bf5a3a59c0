"""Whoever could use a checkpoint before an overwrite still can, and nobody else."""

import contextlib
import errno
import os
import struct
import tempfile
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator

from safe_modules.fixes._repro import Warnings
from scenarios import patched, stock
from scenarios.saves.accidents import refuse

OWNER, TEAMMATE = 1234, 2345
ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


def _acl_for_the_teammate():
    """Its mask shows as the group's bits of the mode, though the group may not read."""
    owner, user, group, mask, others = 1, 2, 4, 16, 32
    entries = [(owner, 7, -1), (user, 7, TEAMMATE), (group, 0, -1), (mask, 7, -1), (others, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)


def _access(path):
    status = path.stat()
    return status.st_uid, status.st_gid, status.st_mode, ACL in os.listxattr(path) and os.getxattr(path, ACL)


ARRANGEMENTS = {
    "mode": lambda file: file.chmod(0o604),
    "own list": lambda file: os.setxattr(file, ACL, _acl_for_the_teammate()),
    "later default list": lambda file: os.setxattr(file.parent, DEFAULT_ACL, _acl_for_the_teammate()),
}


def _changed_by_an_overwrite(device, root):
    changed = []
    for arrangement, arrange in ARRANGEMENTS.items():
        for operation in ("utime", "setxattr", "removexattr", "chown"):
            torch.save(1, file := Path(tempfile.mkdtemp(dir=root), "a.pt"))
            arrange(file)
            before = _access(file)
            with pytest.MonkeyPatch.context() as mount:
                mount.setattr(os, operation, refuse(errno.EPERM))
                torch.save(2, file)
            if (_access(file), torch.load(file)) != (before, 2):
                changed.append((arrangement, operation))
    return changed


def test_a_file_keeps_its_access_whatever_the_mount_refuses(tmp_path):
    assert patched(_changed_by_an_overwrite, 1, "cpu", tmp_path) == [[]]


def _overwrite_in_a_rootless_container(device, folder):
    os.setxattr(folder, DEFAULT_ACL, _acl_for_the_teammate())
    torch.save(1, file := folder / "a.pt")
    before, inode = _access(file), file.stat().st_ino
    os.setxattr = refuse(errno.EINVAL)  # The list names a user whom the container does not map.
    torch.save(2, file)
    return _access(file) == before, file.stat().st_ino != inode


def test_a_file_with_its_folders_list_is_replaced_where_no_list_can_be_set(tmp_path):
    assert patched(_overwrite_in_a_rootless_container, 1, "cpu", tmp_path) == [(True, True)]


def _job():
    accelerator = Accelerator(cpu=True)
    model = torch.nn.Linear(4, 1)
    accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    return accelerator, model


def _modes_after_a_private_job_saves(device, folder):
    accelerator, _ = _job()
    accelerator.save_state(folder, safe_serialization=False)
    for file in folder.iterdir():
        file.chmod(0o640)
    os.umask(0o077)
    accelerator.save_state(folder, safe_serialization=False)
    return {file.stat().st_mode & 0o777 for file in folder.iterdir()}


def test_a_checkpoint_that_was_shared_stays_so_with_its_manifest(tmp_path):
    assert patched(_modes_after_a_private_job_saves, 1, "cpu", tmp_path) == [{0o640}]


def _owner_after_an_overwrite(device, root):
    accelerator, _ = _job()
    file = Path(accelerator.save_state(root / str(os.getpid())), "optimizer.bin")
    os.chown(file, OWNER, TEAMMATE)
    accelerator.save_state(file.parent)
    return file.stat().st_uid, file.stat().st_gid


@needs_root
def test_a_file_keeps_its_owner_and_group(tmp_path):
    """As when a container that runs as root goes on with a user's run."""
    ours, theirs = (launch(_owner_after_an_overwrite, 1, "cpu", tmp_path) for launch in (patched, stock))
    assert ours == theirs == [(OWNER, TEAMMATE)]


@contextlib.contextmanager
def _acting_as(user):
    os.setresgid(user, user, 0)
    os.setresuid(user, user, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)


class _Counter:
    """accelerate saves it after the weights."""

    fails = False

    def state_dict(self):
        if self.fails:
            raise InterruptedError
        return {}

    def load_state_dict(self, state):
        pass


def _take_turns(device, turns):
    """Each turn saves its number as the bias. Returns the bias that is then loaded, and the warnings."""
    accelerator, model = _job()
    accelerator.register_for_checkpointing(counter := _Counter())
    with tempfile.TemporaryDirectory() as root:  # Other users cannot enter pytest's folders.
        os.chmod(root, 0o755)
        for _ in range(2):  # Nor, perhaps, those of the modules that a save and a load import.
            accelerator.load_state(accelerator.save_state(f"{root}/first", safe_serialization=False))
        (folder := Path(root, "shared")).mkdir()
        os.chown(folder, OWNER, OWNER)
        for name in (ACL, DEFAULT_ACL):
            os.setxattr(folder, name, _acl_for_the_teammate())
        warnings = Warnings()
        for number, (user, counter.fails) in enumerate(turns):
            torch.nn.init.constant_(model.bias, number)
            with _acting_as(user), pytest.raises(InterruptedError) if counter.fails else contextlib.nullcontext():
                accelerator.save_state(folder, safe_serialization=False)
        torch.nn.init.constant_(model.bias, -1)
        with _acting_as(TEAMMATE if counter.fails else OWNER):
            accelerator.load_state(folder)
    return model.bias.item(), warnings.text


@needs_root
@pytest.mark.parametrize("users", [(OWNER, TEAMMATE), (OWNER, TEAMMATE, OWNER)])
def test_a_teammates_save_does_not_lock_the_owner_out(users):
    for launch in (stock, patched):
        ((loaded, _),) = launch(_take_turns, 1, "cpu", [(user, False) for user in users])
        assert loaded == len(users) - 1


@needs_root
@pytest.mark.parametrize("users", [(OWNER, TEAMMATE), (OWNER, TEAMMATE, OWNER)])
def test_a_save_that_is_interrupted_among_teammates_leaves_the_one_before(users):
    *finished, last = users
    ((loaded, log),) = patched(_take_turns, 1, "cpu", [*((user, False) for user in finished), (last, True)])
    assert loaded == len(finished) - 1 and "did not finish" in log
