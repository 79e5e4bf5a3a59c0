"""The time to resume a shuffled stream at two positions, and what following its buffer costs while it is read."""

import itertools
import statistics
import time

import datasets
from _table import report
from _timing import interleaved, ratio

import safe_modules

TABLE = datasets.Dataset.from_dict({"id": range(200_000)})


def stream(buffer_size):
    return TABLE.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=buffer_size)


def resume_milliseconds(position, buffer_size):
    """Until the first example."""
    examples = iter(stopped := stream(buffer_size))
    next(itertools.islice(examples, position - 1, None))
    state, expected, seconds = stopped.state_dict(), next(examples), []
    for _ in range(9):
        resumed, start = stream(buffer_size), time.perf_counter()
        resumed.load_state_dict(state)
        first = next(examples := iter(resumed))
        seconds.append(time.perf_counter() - start)
        assert first == expected
        examples.close()
    return f"{statistics.median(seconds) * 1e3:.0f}"


def read(is_patched):
    safe_modules.patch_all(only="datasets" if is_patched else ())
    sum(1 for _ in itertools.islice(stream(1000), 30_000))


if __name__ == "__main__":
    safe_modules.patch_all(only="datasets")
    for size in (100, 1000):
        figures = ", ".join(resume_milliseconds(position, size) for position in (10_000, 100_000))
        report(
            f"Milliseconds to resume at 10,000 and at 100,000 examples, with a buffer of {size:,}", figures, "no growth"
        )
    seconds = interleaved({"patched": lambda: read(True), "stock": lambda: read(False)}, 7, warmup=1)
    report("Reading rows of one number, over unpatched", ratio(seconds, "patched", "stock"))
