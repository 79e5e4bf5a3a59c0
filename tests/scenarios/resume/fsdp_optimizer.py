import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from accelerate.utils import load_fsdp_model
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from safe_modules.checkpoint import load_optimizer
from safe_modules.testing import RankFailure, enable_cpu_fsdp
from scenarios import fired, patched, require_hybrid_fsdp2, stock
from scenarios.resume.fsdp_job import (
    END,
    STOP,
    WRAPPINGS,
    Block,
    Job,
    Net,
    build,
    local_state,
    resumed,
    train,
    unbroken,
)

EXACT = [
    *(Job(w, optimizer) for w in WRAPPINGS for optimizer in ("groups", "sgd", "momentum", "nadam", "unusual")),
    *(Job(w, model=model) for w in WRAPPINGS for model in ("tied", "frozen", "idle")),
    Job("fsdp1", "adagrad"),
    Job("fsdp1", model="checkpointed"),
    Job("fsdp2", "factored"),
]


def _resumed_with_drop_in(device, job, folder):
    accelerator, model, optimizer = build(device, job)
    load_fsdp_model(accelerator.state.fsdp_plugin, accelerator, model, folder)
    with torch.no_grad():
        model(torch.ones(1, 7, device=device), 0)
    load_optimizer(model, optimizer, folder)
    return local_state(optimizer), train(device, model, optimizer, range(STOP, END))


def _failed_load(device, job, folder):
    _, model, optimizer = build(device, job)
    train(device, model, optimizer, range(1))
    before = local_state(optimizer)
    with pytest.raises(ValueError, match="does not fit") as error:
        load_optimizer(model, optimizer, folder)
    assert local_state(optimizer) == before
    return str(error.value)


def _one_rank_has_no_files(device, job, folder):
    load_optimizer(*build(device, job)[1:], folder if dist.get_rank() == 0 else os.path.join(folder, "elsewhere"))


def _resumed_and_fired(device, job, folder):
    return resumed(device, job, folder), fired()


def _hybrid(device, version, folder):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("replicate", "shard"))

    def sharded():
        torch.manual_seed(0)
        model = Net("plain").to(device)
        if version == 1:
            model = FullyShardedDataParallel(
                model,
                device_mesh=mesh,
                device_id=next(model.parameters()).device,
                sharding_strategy=ShardingStrategy.HYBRID_SHARD,
                auto_wrap_policy=torch.distributed.fsdp.wrap.ModuleWrapPolicy([Block]),
                use_orig_params=True,
            )
        else:
            for module in (model.first, model.second, model):
                fully_shard(module, mesh=mesh)
        return model, torch.optim.AdamW(model.parameters())

    model, optimizer = sharded()
    train(device, model, optimizer, range(STOP))
    dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder)
    new_model, new_optimizer = sharded()
    load_optimizer(new_model, new_optimizer, folder)
    assert local_state(new_optimizer) == local_state(optimizer)


class Combined(torch.optim.Optimizer):
    """Steps optimizers that it keeps in a list, which must not happen during a load."""

    def __init__(self, parameters):
        self.children = [torch.optim.AdamW(parameters, lr=0.1)]
        super().__init__(self.children[0].param_groups, {})
        self.state = self.children[0].state

    def step(self, closure=None):
        self.children[0].step()


def _combined_under_ddp(device, folder):
    model = torch.nn.parallel.DistributedDataParallel(Net("plain").to(device))
    optimizer = Combined(model.parameters())
    train(device, model, optimizer, range(STOP))
    dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder)
    model(torch.ones(1, 7, device=device), 0).sum().backward()
    weights, fresh = torch.nn.utils.parameters_to_vector(model.parameters()), Combined(model.parameters())
    load_optimizer(model, fresh, folder)
    assert local_state(fresh) == local_state(optimizer)
    assert torch.equal(weights, torch.nn.utils.parameters_to_vector(model.parameters()))


def _trainer(device, version, folder, checkpoint):
    if device == "cpu":
        enable_cpu_fsdp()
    config = {"transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"], "sync_module_states": False}
    config |= {"version": version, "state_dict_type": "SHARDED_STATE_DICT"}
    if transformers.__version__.startswith("4."):  # It takes these two from the launcher.
        os.environ.update(FSDP_VERSION=str(version), FSDP_STATE_DICT_TYPE="SHARDED_STATE_DICT")
    arguments = TrainingArguments(
        folder,
        fsdp="full_shard auto_wrap",
        fsdp_config=config,
        max_steps=END,
        save_steps=STOP,
        save_strategy="no" if checkpoint else "steps",
        per_device_train_batch_size=2,
        learning_rate=0.01,
        weight_decay=0.1,
        optim="adamw_torch",
        report_to=[],
        disable_tqdm=True,
    )
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=31, use_cache=False, **shape))
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(31, (32, 6))]
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=checkpoint)
    assert trainer.accelerator.state.fsdp_plugin.fsdp_version == version
    return local_state(trainer.optimizer)


class TestFsdpOptimizerResume:
    @pytest.mark.parametrize("job", EXACT, ids=lambda job: "-".join(job[:3]))
    def test_state_and_losses_equal_the_unbroken_run(self, device, job, tmp_path):
        folder = str(tmp_path / "run")
        assert stock(unbroken, 2, device, job, folder) == patched(resumed, 2, device, job, folder)

    @pytest.mark.parametrize("wrapping", WRAPPINGS)
    def test_drop_in_rollback_and_other_world_sizes(self, device, wrapping, tmp_path):
        job, folder = Job(wrapping, "groups", "idle"), str(tmp_path / "optimizer-study")
        expected = stock(unbroken, 2, device, job, folder)
        assert stock(_resumed_with_drop_in, 2, device, job, folder) == expected
        assert patched(resumed, 2, device, job, folder, 2) == expected
        for world_size in (3, 4):
            losses = patched(resumed, world_size, device, job, folder)[0][1]
            assert losses == pytest.approx(expected[0][1], rel=1e-4)

    @pytest.mark.parametrize("version", [1, 2])
    def test_hybrid_sharding(self, device, version, tmp_path):
        if version == 2:
            require_hybrid_fsdp2(device)
        stock(_hybrid, 4, device, version, str(tmp_path))

    @pytest.mark.parametrize("version", [1, 2])
    def test_trainer(self, device, version, tmp_path):
        expected = stock(_trainer, 2, device, version, str(tmp_path), None)
        assert patched(_trainer, 2, device, version, str(tmp_path), str(tmp_path / f"checkpoint-{STOP}")) == expected

    @pytest.mark.parametrize("wrapping", ["fsdp1", "fsdp2"])
    def test_state_that_does_not_fit_is_named_on_every_rank(self, device, wrapping, tmp_path):
        stock(unbroken, 2, device, Job(wrapping), str(tmp_path))
        reasons = {
            "first only": "not in the optimizer",
            "groups": "in another group",
            "momentum": "without SGD's momentum",
            "adamax": "exp_inf",
            "fewer settings": "with betas, eps",
        }
        for optimizer, reason in reasons.items():
            for message in stock(_failed_load, 2, device, Job(wrapping, optimizer), str(tmp_path)):
                assert reason in message
                assert "left.weight" in message

    def test_one_ranks_missing_or_damaged_file_stops_them_all(self, device, tmp_path):
        job = Job("fsdp2")
        stock(unbroken, 2, device, job, str(tmp_path))
        with pytest.raises(RankFailure) as failure:
            stock(_one_rank_has_no_files, 2, device, job, str(tmp_path))
        assert all(failure.value.errors[rank].startswith("FileNotFoundError: on rank 1") for rank in (0, 1))
        (tmp_path / "optimizer_0" / "__1_0.distcp").write_bytes(b"")
        with pytest.raises(RankFailure) as failure:
            patched(resumed, 2, device, job, str(tmp_path))
        assert all("optimizer_0" in failure.value.errors[rank] for rank in (0, 1))

    def test_an_optimizer_of_optimizers_on_an_unsharded_model(self, device, tmp_path):
        stock(_combined_under_ddp, 2, device, str(tmp_path))

    def test_full_state_dict_is_left_to_accelerate(self, device, tmp_path):
        job = Job("fsdp1", state_dict_type="FULL_STATE_DICT")
        losses = stock(unbroken, 2, device, job, str(tmp_path))[0][1]
        (_, resumed_losses), interventions = patched(_resumed_and_fired, 2, device, job, str(tmp_path))[0]
        assert resumed_losses == losses
        assert not interventions
