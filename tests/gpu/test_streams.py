"""What only a GPU can show. On another device the same jobs run, with no delay and nothing counted."""

import pytest

from gpu.steps import Job, in_one_process, peak_memory, waits, with_a_slow_stream
from scenarios import patched, stock

STRATEGIES = ["ddp", "fsdp1", "fsdp2", "zero2", "zero3"]


class TestSlowStream:
    @pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "zero2", "zero3"])
    def test_a_healthy_run_keeps_its_weights_and_its_host_ahead(self, device, strategy):
        (expected, stocks_lead), (got, lead) = (
            launch(with_a_slow_stream, 2, device, Job(strategy))[0] for launch in (stock, patched)
        )
        assert got.equal(expected) and lead >= stocks_lead - 1  # One step may be lost to a pause of the host's.
        # ZeRO's step reads a norm, which waits. Its slow stream still falls behind within each backward.
        assert stocks_lead or device != "cuda" or strategy.startswith("zero"), "the stream was not slow enough"

    @pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "zero2"])
    def test_ranks_that_run_different_layers_equal_one_process(self, device, strategy):
        job = Job(strategy, branches=True)
        expected = stock(in_one_process, 1, device, job)[0]
        for got, _ in patched(with_a_slow_stream, 2, device, job):
            assert (got - expected).abs().max() < 1e-5


@pytest.mark.parametrize("strategy", STRATEGIES)
class TestCosts:
    def test_peak_memory_is_that_of_the_unpatched_run(self, device, strategy):
        expected, got = (launch(peak_memory, 2, device, Job(strategy)) for launch in (stock, patched))
        if device != "cuda":
            pytest.skip("the jobs ran, but only CUDA counts its memory")
        assert max(got) <= max(expected) + 64 * 1024  # Room for flags, and a quarter of one layer's weight.

    def test_a_healthy_step_adds_no_wait_for_the_device(self, device, strategy):
        (expected, _), (got, with_a_read) = (launch(waits, 2, device, Job(strategy))[0] for launch in (stock, patched))
        if device != "cuda":
            pytest.skip("the jobs ran, but only CUDA tells of its waits")
        assert len(with_a_read) > len(got), "a wait was not noticed"
        assert len(got) <= len(expected), (got, expected)
