"""Optimizer state in the forms that `fsdp_optimizer` leaves out."""

import functools
import pickle
import weakref

import accelerate
import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from safe_modules.checkpoint import load_optimizer
from safe_modules.fixes._repro.ranks import random_tensor, whole
from safe_modules.fixes.resume._rank_files import sharded_tensors_allowed
from safe_modules.fixes.resume.repro import accelerate as fsdp_repros
from safe_modules.fixes.resume.repro import torch as dcp_repros
from safe_modules.fixes.resume.repro.accelerate import ADAGRAD
from safe_modules.fixes.resume.repro.torch import Job
from safe_modules.testing import enable_cpu_fsdp
from scenarios import fired, patched, require_hybrid_fsdp2, stock
from scenarios.resume import fsdp_job

BARE = {
    "idle": Job(second_layer="idle"),
    "idle, by number": Job(second_layer="idle", by_name=False),
    "frozen": Job(second_layer="frozen"),
    "frozen, by number": Job(second_layer="frozen", by_name=False),
    "coupled decay, before the first step": Job(0, optimizer=functools.partial(torch.optim.Adam, weight_decay=0.1)),
    "nadam, before the first step": Job(0, optimizer=torch.optim.NAdam),
    "momentum, by number": Job(by_name=False, optimizer=functools.partial(torch.optim.SGD, momentum=0.9)),
    "hsdp": Job(by_name=False, mesh=(2, 2)),
}


def _with_schedule(device, by_name, folder, load):
    model, optimizer = dcp_repros.build(device, Job())
    if not load:
        torch.optim.lr_scheduler.ConstantLR(optimizer)
        dcp_repros.take_step(device, Job(), model, optimizer, 0)
    dcp_repros._save_or_load(Job(by_name=by_name), model, optimizer, folder, load)
    return optimizer.param_groups[0].get("initial_lr")


def _second_stage(device, folder, rate):
    model, optimizer = dcp_repros.build(device, Job())
    dcp_repros._save_or_load(Job(), model, optimizer, folder, True)
    for group in optimizer.param_groups if rate else ():
        group["lr"] = rate
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1).get_last_lr()[0]


def _second_stage_from_an_edited_dict(device, folder):
    model, optimizer = dcp_repros.build(device, Job())
    dcp.load({"optimizer": (state := get_optimizer_state_dict(model, optimizer))}, checkpoint_id=folder)
    state["param_groups"][0]["lr"] = 1e-4
    set_optimizer_state_dict(model, optimizer, state)
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1).get_last_lr()[0]


class _CountsFromOne(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["step"] = self.state[parameter].get("step", 1) + 1


def _count_after_one_step(device, kind, undoes):
    model = torch.nn.Linear(2, 2, bias=False, device=device)
    get_optimizer_state_dict(model, optimizer := kind(model.parameters()))
    optimizer.state[model.weight]["step"] -= undoes
    model(torch.ones(2, device=device)).sum().backward()
    optimizer.step()
    return int(optimizer.state[model.weight]["step"])


def _partial_loads(device, folder):
    model, optimizer = dcp_repros.build(device, Job())
    dcp.load(weights_only := {"model": model.state_dict()}, checkpoint_id=folder)
    settings_only = {"optimizer": {"param_groups": optimizer.state_dict()["param_groups"]}}
    dcp.load(settings_only, checkpoint_id=folder)
    return list(weights_only), list(settings_only["optimizer"]), fired()


def _load_into_a_new_adapter(device, folder, by_name):
    """Returns how many of the adapter's parameters were given the moments of the layer that was trained before."""
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, device=device))

    def state_with(optimizer):
        saved = get_optimizer_state_dict(model, optimizer) if by_name else optimizer.state_dict()
        return {"model": model.state_dict(), "optimizer": saved}

    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2, device=device)).sum().backward()
    optimizer.step()
    dcp.save(state_with(optimizer), checkpoint_id=folder)
    model.requires_grad_(False).append(torch.nn.Linear(2, 2, device=device)).zero_grad()
    state = state_with(torch.optim.AdamW(model[1].parameters()))
    dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    return sum(bool(each["exp_avg"].any()) for each in state["optimizer"]["state"].values() if each)


def _load_with_gradients(device, folder):
    model, optimizer = dcp_repros.build(device, Job())
    model(torch.ones(5, device=device)).sum().backward()
    dcp_repros._save_or_load(Job(), model, optimizer, folder, True)
    return [float(state["step"]) for state in optimizer.state.values()]


def _other_kind_of_state_dict(device, folder):
    model, optimizer = dcp_repros.build(device, Job())
    with pytest.raises(BaseException, match="Make it with the function that made the saved one"):
        dcp.load({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder)


def _nested_under_a_key(device, folder):
    model, optimizer = dcp_repros.build(device, Job())
    dcp_repros.take_step(device, Job(), model, optimizer, 0)
    dcp.save({"app": {"optim": get_optimizer_state_dict(model, optimizer)}, "epoch": 1}, checkpoint_id=folder)
    with pytest.raises(ValueError, match=r"has no optimizer\.param_groups\. Pass key='app\.optim'"):
        load_optimizer(model, optimizer, folder)
    for key in ("app.optim", ("app", "optim")):
        load_optimizer(model, fresh := type(optimizer)(model.parameters()), folder, key=key)
        assert optimizer.state and all(
            whole(fresh.state[p]["exp_avg"]).equal(whole(s["exp_avg"])) for p, s in optimizer.state.items()
        )


def _stepped_before_prepare(device, make_optimizer):
    """Two steps in each process alone, as loading their state would leave it, and two more under FSDP2."""
    torch.manual_seed(0)
    model = torch.nn.Linear(5, 7).to(device)
    optimizer = make_optimizer(model.parameters())
    for step in range(4):
        if step == 2 and torch.distributed.get_world_size() > 1:
            if device == "cpu":
                enable_cpu_fsdp()
            accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
            model, optimizer = accelerator.prepare(model, optimizer)
        model(random_tensor(3, 5, seed=step, device=device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [whole(parameter) for parameter in model.parameters()]


class OnLocalShards(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.state.update({each: {"momentum": torch.zeros_like(each)} for each in self.param_groups[0]["params"]})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            weight, gradient = (getattr(each, "_local_tensor", each) for each in (parameter, parameter.grad))
            weight -= 0.1 * self.state[parameter].setdefault("momentum", torch.zeros_like(weight)).lerp_(gradient, 0.5)


def _resumed_and_fired(device, folder):
    return dcp_repros.train(device, Job(), folder, True).tolist(), fired()


class _Gadget:
    def __reduce__(self):
        return getattr, (torch.Tensor, "__class__")


def _replaced_parameters_alive(device):
    optimizer, references = torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))]), []
    for size in range(2, 5):
        optimizer.state_dict()
        references.append(weakref.ref(optimizer.param_groups[0]["params"][0]))
        optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(torch.ones(size))
    return [reference() is not None for reference in references]


def _fused_step_device(device, folder):
    model = torch.nn.Linear(2, 2).to(device)
    saved, resumed = (torch.optim.AdamW(model.parameters(), fused=True) for _ in range(2))
    resumed.model = model  # So that it cannot be rehearsed.
    model(torch.ones(2, device=device)).sum().backward()
    saved.step()
    dcp.save({"optimizer": get_optimizer_state_dict(model, saved)}, checkpoint_id=folder)
    load_optimizer(model, resumed, folder)
    return {state["step"].device.type for state in resumed.state.values()}


class TestResumeOptimizer:
    def test_a_state_dict_keeps_no_replaced_parameter_alive(self, device):
        assert patched(_replaced_parameters_alive, 1, device) == [[False] * 3]

    def test_a_fused_optimizers_step_stays_on_the_device(self, device, tmp_path):
        assert stock(_fused_step_device, 1, device, tmp_path) == [{device}]

    @pytest.mark.parametrize("job", BARE.values(), ids=BARE)
    def test_bare_dcp(self, device, tmp_path, job):
        if job is BARE["hsdp"]:
            require_hybrid_fsdp2(device)
        ranks = torch.Size(job.mesh).numel()
        unbroken = stock(dcp_repros.train, ranks, device, job)[0]
        for resume in (False, True):
            assert torch.equal(patched(dcp_repros.train, ranks, device, job, tmp_path, resume)[0], unbroken)

    @pytest.mark.parametrize("by_name", [False, True])
    def test_initial_lr(self, device, tmp_path, by_name):
        stock(_with_schedule, 2, device, by_name, tmp_path, False)
        assert patched(_with_schedule, 2, device, by_name, tmp_path, True) == [0.05, 0.05]

    def test_a_new_schedule_starts_from_a_rate_that_the_script_sets(self, device, tmp_path):
        stock(_with_schedule, 2, device, True, tmp_path, False)
        assert [patched(_second_stage, 2, device, tmp_path, rate)[0] for rate in (1e-4, None)] == [1e-4, 0.05]
        assert patched(_second_stage_from_an_edited_dict, 2, device, tmp_path)[0] == 1e-4

    @pytest.mark.parametrize(("kind", "undoes", "count"), [(torch.optim.AdamW, 1, 1), (_CountsFromOne, 0, 2)])
    def test_the_dummy_step_is_taken_off_the_count_once(self, device, kind, undoes, count):
        assert patched(_count_after_one_step, 1, device, kind, undoes) == [count]

    def test_a_load_with_gradients_present(self, device, tmp_path):
        stock(dcp_repros.train, 2, device, Job(), tmp_path)
        assert patched(_load_with_gradients, 2, device, tmp_path)[0] == [3] * 4

    def test_loads_that_are_partial_on_purpose_and_ones_that_do_not_fit(self, device, tmp_path):
        stock(dcp_repros.train, 2, device, Job(by_name=False), tmp_path)
        assert patched(_partial_loads, 2, device, tmp_path)[0] == (["model"], ["param_groups"], {})
        patched(_other_kind_of_state_dict, 2, device, tmp_path)

    @pytest.mark.parametrize("by_name", [False, True])
    def test_a_partial_load_gives_a_new_adapter_no_state(self, device, tmp_path, by_name):
        assert patched(_load_into_a_new_adapter, 1, device, tmp_path, by_name) == [0]

    def test_a_healthy_resume_is_unchanged(self, device, tmp_path):
        unbroken = stock(dcp_repros.train, 2, device, Job(), tmp_path)[0]
        weights, interventions = patched(_resumed_and_fired, 2, device, tmp_path)[0]
        assert weights == unbroken.tolist()
        assert interventions.keys() <= {"torch.optimizer-dummy-step"}  # The load then overwrites that state.

    def test_stock_loads_a_save_from_before_the_first_step(self, device, tmp_path):
        unbroken = patched(dcp_repros.train, 2, device, Job(0), tmp_path)[0]
        assert torch.equal(stock(dcp_repros.train, 2, device, Job(0), tmp_path, True)[0], unbroken)

    @pytest.mark.parametrize("wrapping", ["fsdp1", "fsdp2"])
    @pytest.mark.parametrize(("optimizer", "model"), [("sgd", "plain"), ("adamw", "idle"), ("groups", "frozen")])
    def test_full_state_dict(self, device, tmp_path, wrapping, optimizer, model):
        job = fsdp_job.Job(wrapping, optimizer, model, "FULL_STATE_DICT")
        _, losses = stock(fsdp_job.unbroken, 2, device, job, tmp_path)[0]
        assert patched(fsdp_job.resumed, 2, device, job, tmp_path)[0][1] == losses

    def test_rank_files_get_no_other_attribute(self, tmp_path):
        torch.save(_Gadget(), tmp_path / "file")
        before = set(torch.serialization.get_safe_globals())
        with sharded_tensors_allowed(torch.nn.Identity(), lambda: None), pytest.raises(pickle.UnpicklingError):
            torch.load(tmp_path / "file", weights_only=True)
        assert set(torch.serialization.get_safe_globals()) == before

    def test_an_optimizer_that_the_checkpoint_nests(self, device, tmp_path):
        stock(_nested_under_a_key, 2, device, tmp_path)

    @pytest.mark.parametrize("make_optimizer", [torch.optim.AdamW, ADAGRAD], ids=["adamw", "adagrad"])
    def test_state_from_before_prepare_is_kept_under_fsdp2(self, device, make_optimizer):
        expected = stock(_stepped_before_prepare, 1, device, make_optimizer)[0]
        torch.testing.assert_close(patched(_stepped_before_prepare, 2, device, make_optimizer), [expected] * 2)

    @pytest.mark.parametrize("state_dict_type", ["SHARDED_STATE_DICT", "FULL_STATE_DICT"])
    def test_adagrad_resumes_under_fsdp2(self, device, tmp_path, state_dict_type):
        job = fsdp_repros.Job(2, state_dict_type, optimizer=ADAGRAD)
        unbroken = patched(fsdp_repros._train, 2, device, job, tmp_path, False)
        assert patched(fsdp_repros._train, 2, device, job, tmp_path, True) == unbroken

    def test_an_optimizer_that_steps_local_shards_starts_afresh_as_on_stock(self, device):
        got = patched(_stepped_before_prepare, 2, device, OnLocalShards)
        assert all(weight.isfinite().all() for weight in got[0])
        if not accelerate.__version__.startswith("1.7."):  # Whose prepare raises.
            torch.testing.assert_close(got, stock(_stepped_before_prepare, 2, device, OnLocalShards), rtol=0, atol=0)
