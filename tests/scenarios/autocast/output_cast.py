import copy
import functools
import pickle
import tempfile
import threading
from types import MethodType

import pytest
import torch
from accelerate import Accelerator, DistributedType
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint
from transformers import Trainer, TrainingArguments

import safe_modules
from safe_modules.fixes._repro.ranks import random_tensor
from safe_modules.nn import follow_caller_autocast
from scenarios import fired, patched, stock

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


def _accelerator(device, precision="bf16"):
    accelerator = Accelerator(cpu=device == "cpu", mixed_precision=precision)
    accelerator.native_amp = True  # For float16 on a CPU, which torch supports and accelerate leaves off.
    return accelerator


def _prepared(device, precision="bf16"):
    accelerator = _accelerator(device, precision)
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(device)
    prepared = accelerator.prepare_model(copy.deepcopy(plain), evaluation_mode=True)
    return accelerator, plain, prepared, random_tensor(2, 8, seed=0, device=device)


def _under_more_wrappers(device):
    accelerator, plain, model, x = _prepared(device, "bf16")
    with pytest.raises(ValueError, match="Sequential has not been prepared"):
        follow_caller_autocast(plain, accelerator)
    inner = model.forward

    def forward(self, *args, **kwargs):  # The form of accelerate's fp8 wrapper, which needs Transformer Engine.
        return inner(*args, **kwargs)

    forward.__wrapped__ = inner
    model.forward = MethodType(forward, model)
    add_hook_to_module(model, ModelHook())
    compiled = follow_caller_autocast(torch.compile(model, backend="eager"), accelerator)
    follow_caller_autocast(model, accelerator)
    with torch.autocast(device, torch.bfloat16):
        inside = model(x).dtype, compiled(x).dtype
    return *inside, model(x).dtype, compiled(x).dtype


def _without_mixed_precision(device):
    accelerator, _, model, _ = _prepared(device, "no")
    return follow_caller_autocast(model, accelerator) is model


def _regions(device, precision, how):
    if how == "patched first":
        safe_modules.patch_all()
    accelerator, plain, model, x = _prepared(device, precision)
    if how == "patched last":
        safe_modules.patch_all()
    elif how == "drop-in":
        follow_caller_autocast(model, accelerator)
    half, other = HALF[precision], HALF["fp16" if precision == "bf16" else "bf16"]
    own = functools.partial(torch.autocast, device, half)

    assert model(x).dtype == torch.float32
    with accelerator.autocast():
        assert model(x).dtype == torch.float32
    decorated = accelerator.autocast()(lambda: model(x).dtype)
    assert decorated() == decorated() == torch.float32
    with torch.autocast(device, other):
        assert model(x).dtype == torch.float32
    assert not fired()
    with own():
        assert model(x).dtype == model.eval()(x).dtype == half
        assert torch.equal(model(x), plain(x))
        with own(enabled=False):
            assert model(x).dtype == torch.float32
        with accelerator.autocast():
            assert model(x).dtype == torch.float32
        with pytest.raises(RuntimeError):
            model(x[:, :1])
        assert copy.deepcopy(model)(x).dtype == half
    with accelerator.autocast(), own():
        assert model(x).dtype == half
    if how != "drop-in":  # It does not see regions being entered.
        with accelerator.autocast(), torch.autocast("xpu", enabled=False):
            assert model(x).dtype == torch.float32
            with own():
                assert model(x).dtype == half
    unwrapped = pickle.loads(pickle.dumps(accelerator.unwrap_model(model, keep_fp32_wrapper=False)))
    assert torch.equal(unwrapped(x), plain(x))


class _Region(torch.autocast):
    def __init__(self, device):
        super().__init__(device, torch.bfloat16)


def _compiled_subclass_of_autocast(device):
    _prepared(device)[2](x := torch.ones(8, 8, device=device))

    @torch.compile(backend="eager")
    def square(x):
        with _Region(x.device.type):
            return x @ x

    return square(x).dtype


def _frozen_teacher_in_a_checkpoint(device):
    _, student, teacher, x = _prepared(device)

    def distil(x):
        with torch.no_grad():
            target = teacher(x)
        return (student(x) * target).sum()

    with torch.autocast(device, torch.bfloat16):
        loss = checkpoint(distil, x, use_reentrant=False)
    loss.backward()
    return student[0].weight.grad.isfinite().all().item()


def _other_thread(device):
    accelerator, _, model, x = _prepared(device)
    dtypes = []
    call = torch.autocast(device, torch.bfloat16)(lambda: dtypes.append(model(x).dtype))
    with accelerator.autocast():
        thread = threading.Thread(target=call)
        thread.start()
        thread.join()
    assert dtypes == [torch.bfloat16]


class _Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        hidden = self.inner(x)
        return {"hidden": [hidden.bfloat16()], "inner_was_float32": hidden.dtype == torch.float32}


def _nested(device, compiled):
    accelerator, _, inner, x = _prepared(device)
    outer = accelerator.prepare_model(_Outer(inner), evaluation_mode=True)
    outputs = (torch.compile(outer, backend="eager", fullgraph=True) if compiled else outer)(x)
    assert outputs["inner_was_float32"]
    assert outputs["hidden"][0].dtype == torch.float32


def _compiled(device):
    accelerator, _, model, x = _prepared(device)
    counter = CompileCounter()
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    counts = []
    for _ in range(4):
        assert compiled(x).dtype == torch.float32
        with torch.autocast(device, torch.bfloat16):
            assert compiled(x).dtype == torch.bfloat16
        with accelerator.autocast():
            assert compiled(x).dtype == torch.float32
        counts.append(counter.frame_count)
    assert counts[1] == counts[-1] <= 6

    @torch.compile(backend="eager", fullgraph=True)
    def opens_its_own_region(x):
        with torch.autocast(device, torch.bfloat16):
            return model(x)

    assert opens_its_own_region(x).dtype == torch.bfloat16
    checkpointed = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), backend="eager", fullgraph=True)
    with torch.autocast(device, torch.bfloat16):
        assert checkpointed(x).dtype == (torch.bfloat16 if torch.__version__ >= "2.13" else torch.float32)


def _compiled_step(device):
    accelerator, _, model, x = _prepared(device)

    def step(x):
        with accelerator.autocast():
            return model(x)

    def checkpointed(x):
        return checkpoint(model, x, use_reentrant=False)

    return torch.compile(step, backend="eager")(x), torch.compile(checkpointed, backend="eager", fullgraph=True)(x)


def _checkpointed_gradient(device, own, reentrant):
    accelerator, plain, model, x = _prepared(device)
    gradients = []
    for forward in (plain if own else model, model):

        def loss(x, forward=forward):
            return forward(x).sin().sum()

        x = x.detach().requires_grad_()
        with torch.autocast(device, torch.bfloat16) if own else accelerator.autocast():
            value = checkpoint(loss, x, use_reentrant=reentrant) if gradients else loss(x)
        with torch.no_grad(), accelerator.autocast() if own else torch.autocast(device, torch.bfloat16):
            model(x)
        value.backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


def _checkpointed_in_both_regions(device, reentrant):
    accelerator, _, model, x = _prepared(device)
    gradients = []
    for run in (lambda function, x: function(x), functools.partial(checkpoint, use_reentrant=reentrant)):
        x, total = x.detach().requires_grad_(), 0
        for region in (torch.autocast(device, torch.bfloat16), accelerator.autocast()):
            with region:
                total = total + run(lambda x: model(x).sin().sum(), x)
        total.backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


class _Classifier(nn.Linear):
    def forward(self, x, labels=None):
        return super().forward(x)


def _trainer(device):
    seen = set()

    class OwnLoss(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(inputs["x"])
            with torch.autocast(device, torch.bfloat16):
                seen.add((logits.dtype, model(inputs["x"]).dtype))
            return logits.square().mean()

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, use_cpu=device == "cpu", bf16=True, max_steps=2, save_strategy="no", report_to=[], disable_tqdm=True
        )
        OwnLoss(_Classifier(8, 2), arguments, train_dataset=[{"x": torch.ones(8), "labels": 0}] * 8).train()
    assert seen == {(torch.float32, torch.bfloat16)}


def _train(device):
    accelerator = _accelerator(device)
    assert accelerator.distributed_type != DistributedType.NO
    torch.manual_seed(0)
    model = nn.Linear(8, 8)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for step in range(3):
        with accelerator.autocast():
            loss = model(random_tensor(2, 8, seed=step + accelerator.process_index, device=device)).logsumexp(-1).sum()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).tolist(), fired()


class TestOutputCast:
    @pytest.mark.parametrize("how", ["patched first", "patched last", "drop-in"])
    @pytest.mark.parametrize("precision", HALF)
    def test_only_the_callers_own_region_keeps_half_precision(self, device, precision, how):
        stock(_regions, 1, device, precision, how)

    @pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch cannot compile it unpatched either")
    def test_compiled_code_may_enter_a_subclass_of_autocast(self, device):
        assert patched(_compiled_subclass_of_autocast, 1, device) == stock(_compiled_subclass_of_autocast, 1, device)

    def test_a_model_that_a_checkpoint_runs_without_gradients(self, device):
        assert patched(_frozen_teacher_in_a_checkpoint, 1, device) == [True]

    def test_a_region_belongs_to_its_thread(self, device):
        patched(_other_thread, 1, device)

    @pytest.mark.parametrize("compiled", [False, True])
    def test_a_prepared_model_inside_another_keeps_float32(self, device, compiled):
        patched(_nested, 1, device, compiled)

    def test_compiles_whole_and_does_not_keep_recompiling(self, device):
        patched(_compiled, 1, device)

    def test_compiled_steps_are_unchanged(self, device):
        for got, expected in zip(
            patched(_compiled_step, 1, device)[0], stock(_compiled_step, 1, device)[0], strict=True
        ):
            torch.testing.assert_close(got, expected, rtol=0, atol=0)

    @pytest.mark.parametrize("reentrant", [False, True])
    @pytest.mark.parametrize("own", [False, True])
    def test_checkpointing_recomputes_the_forwards_dtypes(self, device, own, reentrant):
        patched(_checkpointed_gradient, 1, device, own, reentrant)

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_also_after_calls_in_both_kinds_of_region(self, device, reentrant):
        patched(_checkpointed_in_both_regions, 1, device, reentrant)

    def test_trainers_region_is_not_the_callers(self, device):
        patched(_trainer, 1, device)

    def test_healthy_run_is_unchanged(self, device):
        assert patched(_train, 2, device) == stock(_train, 2, device)

    def test_the_drop_in_reaches_through_other_wrappers(self, device):
        assert stock(_under_more_wrappers, 1, device) == [(torch.bfloat16,) * 2 + (torch.float32,) * 2]

    def test_the_drop_in_takes_a_model_that_was_prepared_without_a_cast(self, device):
        assert stock(_without_mixed_precision, 1, device) == [True]
