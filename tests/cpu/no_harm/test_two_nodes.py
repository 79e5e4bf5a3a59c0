"""Two torchrun agents on loopback stand for two nodes. One node's worker dies, and the job goes on."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
import torch.distributed as dist

from safe_modules import cli
from safe_modules.testing._ranks import _free_port
from scenarios import patched
from scenarios.no_harm import two_nodes_job as job

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 300


@contextlib.contextmanager
def node(folder, port, fate):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=1"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "safe_modules", "run", "--", *torchrun, job.__file__, folder, fate]
    folder.mkdir()
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, cwd=folder) as agent:
        try:
            yield agent
        finally:
            agent.terminate()  # On which it ends its worker.


@pytest.mark.skipif(not hasattr(dist.Store, "list_keys"), reason="the job cannot clear gloo's old addresses")
def test_a_job_ends_as_an_unbroken_one_after_a_node_restarts(tmp_path):
    folders, port = [tmp_path / "survivor", tmp_path / "victim"], _free_port()
    with node(folders[0], port, "hang") as survivor, node(folders[1], port, "die") as victim:
        assert [agent.wait(TIMEOUT_SECONDS) for agent in (victim, survivor)] == [0, 0]
    results = [json.loads((folder / "result.json").read_text()) for folder in folders]

    # torchrun counts only a node's own failures, so the ranks of one attempt disagree on its number.
    assert [result["restarts"] for result in results] == [0, 1]
    for folder, result in zip(folders, results, strict=True):
        saved = {path.name for path in (folder / f"checkpoint-{job.SAVED_STEP}").iterdir()}
        assert "model.safetensors" in saved and f"rng_state_{1 - result['rank']}.pth" not in saved
        assert cli.main(["verify", str(folder)]) == 0

    assert [result["idle"] for result in results] == [[1, 1, 1, 1]] * 2, "weight decay reached an unused parameter"
    last_epoch = [n for result in results for batch in result["batches"][-job.STEPS_PER_EPOCH :] for n in batch]
    assert sorted(last_epoch) == list(range(job.EXAMPLES))
    unbroken = patched(job.train, 2, "cpu", tmp_path / "unbroken")
    for result in results:
        assert result["batches"] == unbroken[result["rank"]]["batches"][job.SAVED_STEP :]
        assert result["weights"] == unbroken[result["rank"]]["weights"]
