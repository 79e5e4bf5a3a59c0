"""Whoever could use a checkpoint before an overwrite still can, and nobody else."""

import errno
import os
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from scenarios import patched, stock
from scenarios.saves.accidents import refuse
from scenarios.saves.users import ACL, DEFAULT_ACL, OWNER, TEAMMATE, acl_for_the_teammate, needs_root, small_job


def _access(path):
    status = path.stat()
    return status.st_uid, status.st_gid, status.st_mode, ACL in os.listxattr(path) and os.getxattr(path, ACL)


ARRANGEMENTS = {
    "mode": lambda file: file.chmod(0o604),
    "own list": lambda file: os.setxattr(file, ACL, acl_for_the_teammate()),
    "later default list": lambda file: os.setxattr(file.parent, DEFAULT_ACL, acl_for_the_teammate()),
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
    os.setxattr(folder, DEFAULT_ACL, acl_for_the_teammate())
    torch.save(1, file := folder / "a.pt")
    before, inode = _access(file), file.stat().st_ino
    os.setxattr = refuse(errno.EINVAL)  # The list names a user whom the container does not map.
    torch.save(2, file)
    return _access(file) == before, file.stat().st_ino != inode


def test_a_file_with_its_folders_list_is_replaced_where_no_list_can_be_set(tmp_path):
    assert patched(_overwrite_in_a_rootless_container, 1, "cpu", tmp_path) == [(True, True)]


def _modes_after_a_private_job_saves(device, folder):
    accelerator, _ = small_job()
    accelerator.save_state(folder, safe_serialization=False)
    for file in folder.iterdir():
        file.chmod(0o640)
    os.umask(0o077)
    accelerator.save_state(folder, safe_serialization=False)
    return {file.stat().st_mode & 0o777 for file in folder.iterdir()}


def test_a_checkpoint_that_was_shared_stays_so_with_its_manifest(tmp_path):
    assert patched(_modes_after_a_private_job_saves, 1, "cpu", tmp_path) == [{0o640}]


def _owner_after_an_overwrite(device, root):
    accelerator, _ = small_job()
    file = Path(accelerator.save_state(root / str(os.getpid())), "optimizer.bin")
    os.chown(file, OWNER, TEAMMATE)
    accelerator.save_state(file.parent)
    return file.stat().st_uid, file.stat().st_gid


@needs_root
def test_a_file_keeps_its_owner_and_group(tmp_path):
    """As when a container that runs as root goes on with a user's run."""
    ours, theirs = (launch(_owner_after_an_overwrite, 1, "cpu", tmp_path) for launch in (patched, stock))
    assert ours == theirs == [(OWNER, TEAMMATE)]


def _modes_of_shards(device, root):
    folder = root / str(os.getpid())
    dcp.save({"weight": torch.zeros(3)}, checkpoint_id=folder)
    for shard in folder.glob("*.distcp"):
        shard.chmod(0o600)
    for _ in range(2):
        dcp.save({"weight": torch.ones(3)}, checkpoint_id=folder)
    return [shard.stat().st_mode & 0o777 for shard in folder.glob("*.distcp")]


def test_private_shards_stay_private_under_their_new_names(tmp_path):
    assert patched(_modes_of_shards, 1, "cpu", tmp_path) == stock(_modes_of_shards, 1, "cpu", tmp_path) == [[0o600]]


def _modes_of_a_subfolder_during_a_save(device, folder):
    accelerator, _ = small_job()
    accelerator.save_state(folder)
    (folder / "samples").mkdir(0o700)
    (folder / "samples" / "first.txt").write_text("private")
    modes = []
    accelerator.register_save_state_pre_hook(
        lambda *_: modes.extend(each.stat().st_mode & 0o777 for each in folder.rglob("samples"))
    )
    accelerator.save_state(folder)
    return modes


def test_a_private_subfolder_is_as_private_in_the_previous_checkpoint(tmp_path):
    assert patched(_modes_of_a_subfolder_during_a_save, 1, "cpu", tmp_path) == [[0o700, 0o700]]


def _owners_during_a_save(device, folder):
    owners = []

    class Witness:
        def __reduce__(self):
            owners.extend(entry.stat().st_uid for entry in folder.iterdir())
            return int, ()

    os.chown(folder, OWNER, OWNER)
    torch.save(Witness(), folder / "a.pt")
    return owners


@needs_root
def test_the_hidden_folder_that_a_killed_root_would_leave_is_the_users_to_delete(tmp_path):
    assert patched(_owners_during_a_save, 1, "cpu", tmp_path) == [[OWNER]]
