"""Checksums that are taken as the bytes are written must be those that a load reads from the file."""

import contextlib
import io
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp

from safe_modules.fixes.saves import _checksums, _survey
from safe_modules.fixes.saves._checksums import ALGORITHM, BLOCK_SIZE
from scenarios import patched


@pytest.mark.parametrize("size", [0, 1, BLOCK_SIZE - 1, BLOCK_SIZE, BLOCK_SIZE + 1, 3 * BLOCK_SIZE])
def test_any_division_into_writes(tmp_path, size):
    draw, passing = random.Random(size), _checksums.InPassing()
    (path := tmp_path / "file").write_bytes(content := draw.randbytes(size))
    cuts = sorted(draw.randint(0, size) for _ in range(2))
    for start, stop in zip([0, *cuts], [*cuts, size], strict=True):
        passing.add(content[start:stop])
    blocks = [(path, number) for number in range(_checksums.block_count(size))]
    assert passing.digests() == _checksums.digests(blocks, ALGORITHM)


class _Inverting(io.FileIO):
    """As a cipher does, it keeps the size."""

    def write(self, data):
        return super().write(bytes(data).translate(bytes(range(255, -1, -1))))


def _save(device, folder, threads, inverts):
    read_back, stock_digests = set(), _checksums.digests

    def digests(blocks, *args, **kwargs):
        read_back.update(path.suffix for path, _ in blocks)
        return stock_digests(blocks, *args, **kwargs)

    def create_stream(path, mode):
        return contextlib.closing((_Inverting if path.suffix == ".distcp" else io.FileIO)(path, "w"))

    _checksums.digests, writer = digests, dcp.FileSystemWriter(folder, thread_count=threads)
    if inverts:
        writer.fs.create_stream = create_stream
    dcp.save({"step": 3, **{f"w{n}": torch.randn(400_000) for n in range(4)}}, storage_writer=writer)
    return ".distcp" in read_back


@pytest.mark.parametrize(("threads", "inverts"), [(1, False), (2, False), (1, True)])
def test_dcp_reads_back_only_what_it_did_not_see_written(tmp_path, threads, inverts):
    assert patched(_save, 2, "cpu", tmp_path, threads, inverts) == [inverts] * 2
    verdict = _survey.judge(tmp_path)
    assert (verdict.state, verdict.has_checksums, verdict.findings) == ("whole", True, ())


class _Rewriting(dcp.FileSystemWriter):
    def _write_data(self, *args):
        future = super()._write_data(*args)
        for path in (self.path / result.storage_data.relative_path for result in future.wait()):
            path.write_bytes(path.read_bytes()[::-1])
        return future


def _save_and_rewrite(device, folder):
    dcp.save({"weight": torch.randn(1000)}, storage_writer=_Rewriting(folder))


def test_a_writer_that_rewrites_its_shards(tmp_path):
    patched(_save_and_rewrite, 1, "cpu", tmp_path)
    assert _survey.judge(tmp_path).findings == ()
