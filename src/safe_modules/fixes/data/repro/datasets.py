import itertools
from typing import Any

import datasets

from safe_modules.fixes._repro import Outcome


def _stream() -> Any:
    return datasets.Dataset.from_dict({"id": range(400)}).to_iterable_dataset(num_shards=4).shuffle(0, buffer_size=50)


def shuffle_buffer(device: str) -> Outcome:
    """A shuffled stream that is resumed from its `state_dict` goes on with the examples of an unbroken pass."""
    stopped, resumed = _stream(), _stream()
    seen = [example["id"] for example in itertools.islice(stopped, 100)]
    resumed.load_state_dict(stopped.state_dict())
    seen += [example["id"] for example in resumed]
    is_same = seen == [example["id"] for example in _stream()]
    return Outcome(is_same, f"{400 - len(set(seen))} of 400 examples are never seen; the unbroken order: {is_same}")
