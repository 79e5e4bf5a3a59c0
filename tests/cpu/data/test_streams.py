"""Shuffled streams of `datasets`, resumed from their state. No device or rank matters."""

import io
import itertools
import json
from pathlib import Path

import datasets
import pytest
import torch
from numpy.random import MT19937, Generator

import safe_modules
from safe_modules.fixes._repro import Warnings
from safe_modules.testing import run_ranks

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format-1" / f"shuffled-stream-{datasets.__version__}.json"


def _table(size=3000):
    return datasets.Dataset.from_dict({"id": range(size)}).to_iterable_dataset(num_shards=4)


def _rows(shards):
    for shard in shards:
        yield from ({"id": number} for number in range(750 * shard, 750 * (shard + 1)))


def _generated(shards=4):
    return datasets.IterableDataset.from_generator(_rows, gen_kwargs={"shards": list(range(shards))})


STREAMS = {
    "a table": lambda: _table().shuffle(0, buffer_size=20),
    "a generator": lambda: _generated().shuffle(0, buffer_size=20),
    "another bit generator": lambda: _table().shuffle(generator=Generator(MT19937(0)), buffer_size=20),
    "a buffer of one": lambda: _table().shuffle(0, buffer_size=1),
    "a buffer larger than the stream": lambda: _table().shuffle(0, buffer_size=5000),
    "mapped in batches before": lambda: _table().map(dict, batched=True, batch_size=7).shuffle(0, buffer_size=20),
    "mapped in batches after": lambda: _generated().shuffle(0, buffer_size=20).map(dict, batched=True, batch_size=7),
    "filtered and formatted": lambda: (
        _table().filter(lambda row: row["id"] % 7).shuffle(0, buffer_size=20).with_format("torch")
    ),
    "shuffled twice": lambda: _generated().shuffle(0, buffer_size=20).shuffle(1, buffer_size=9),
    "interleaved": lambda: datasets.interleave_datasets(
        [_table(1500).shuffle(seed, buffer_size=20) for seed in (0, 1)]
    ),
}
if datasets.__version__ == "4.0.0":  # Its own state loses the rest of a table in these, even with no shuffle.
    del STREAMS["mapped in batches before"], STREAMS["filtered and formatted"]


def _read(name, is_patched, state=None, count=None, epoch=0):
    """Returns the ids, the state after them, and the warnings."""
    safe_modules.patch_all(only="datasets" if is_patched else (), strict=True)
    stream, warnings = STREAMS[name](), Warnings("datasets")
    stream.set_epoch(epoch)
    if state is not None:
        stream.load_state_dict(state)
    examples = iter(stream)
    ids = [int(example["id"]) for example in itertools.islice(examples, count)]
    torch.save(stream.state_dict(), file := io.BytesIO())
    return ids, torch.load(io.BytesIO(file.getvalue()), weights_only=True), warnings.text


def _in_a_fork(function, *args):
    return run_ranks(function, 1, *args, backend=None)[0]


def _with_many_resumes(name, epoch):
    seen, state = [], None
    for count in (1, 12, 1400, 3, 1000, None):
        ids, state, warnings = _read(name, True, state, count, epoch)
        assert "left out" not in warnings and "refilled" not in warnings
        seen += ids
    return seen, _read(name, False, epoch=epoch)[0]


@pytest.mark.parametrize("name", STREAMS)
def test_it_goes_on_in_the_order_of_an_unpatched_unbroken_pass(name):
    seen, expected = _in_a_fork(_with_many_resumes, name, len(name) % 2)
    assert seen == expected and len(seen) > 2500


def _across_releases():
    ours, theirs = (_read("a table", is_patched, count=500)[1] for is_patched in (True, False))
    return [_read("a table", *each)[::2] for each in ((False, theirs), (False, ours), (True, theirs))]


def test_unpatched_jobs_load_our_state_and_we_theirs_with_one_warning():
    (expected, _), (from_ours, _), (from_theirs, warnings) = _in_a_fork(_across_releases)
    assert from_ours == from_theirs == expected
    assert warnings.count("does not describe its shuffle buffer") == 1


def _with_another_filter():
    STREAMS["thinned"] = lambda: _generated(1).filter(lambda row: row["id"] % 3 == 0).shuffle(0, buffer_size=20)
    STREAMS["whole"] = lambda: _generated(1).filter(lambda row: True).shuffle(0, buffer_size=20)
    return _read("whole", True, _read("thinned", True, count=100)[1], 1)[2]


def test_a_source_that_has_changed_gets_a_warning():
    assert _in_a_fork(_with_another_filter).count("has changed since its state was saved") == 1


def _preview_and_go_on_unpatched():
    state, stream = _read("a table", True, count=500)[1], STREAMS["a table"]()
    stream.load_state_dict(state)
    next(iter(stream))
    safe_modules.unpatch_all()
    return [example["id"] for example in stream], _read("a table", False, state)[0]


def test_a_stream_that_was_previewed_can_go_to_an_unpatched_worker():
    got, expected = _in_a_fork(_preview_and_go_on_unpatched)
    assert got == expected


def _examples_read_to_resume(stop):
    safe_modules.patch_all(only="datasets")
    read = []
    noting = _table(20_000).map(lambda row: read.append(row) or row)
    stopped, resumed = (noting.shuffle(0, buffer_size=20) for _ in range(2))
    examples = iter(stopped)
    list(itertools.islice(examples, stop))
    resumed.load_state_dict(stopped.state_dict())
    read.clear()
    next(iter(resumed))
    return len(read)


def test_a_resume_does_not_read_from_the_start():
    assert 0 < _in_a_fork(_examples_read_to_resume, 10_000) < 1500


@pytest.mark.parametrize("fixture", [FIXTURE] * FIXTURE.exists(), ids=lambda path: path.stem)
def test_a_stored_state_of_format_1_opens(fixture):
    """It lies inside the library's own state, so there is one for each pinned release."""
    resumed = _in_a_fork(_read, "a table", True, json.loads(fixture.read_text()))[0]
    assert resumed == _in_a_fork(_read, "a table", False)[0][1500:]


def test_a_newer_format_is_refused():
    state = _in_a_fork(_read, "a table", True, None, 100)[1]
    state["safe_modules_shuffle"]["version"] = 2
    with pytest.raises(Exception, match="has format 2"):
        _in_a_fork(_read, "a table", True, state)
