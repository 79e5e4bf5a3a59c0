"""Bare loops, mostly under DDP."""

import contextlib
import time
import weakref

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

from check.programs import kit
from check.programs.kit import adam, batches, classifier, finds, healthy, rank, train


@healthy(replicas="verified: 8 parameters on 2 ranks")
def dropout_batch_norm_and_clipping_by_value():
    model = DDP(nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Dropout(0.4), nn.Linear(9, 5), nn.Linear(5, 3)))
    torch.manual_seed(rank())
    train(model, before_step=lambda: nn.utils.clip_grad_value_(model.parameters(), 0.05))


@healthy(options={"ranks": 1}, data="not checked", hang="not checked")
def one_process():
    train(classifier(0.2))


@healthy(on_devices=True)
def accumulation_with_a_scaler_that_skips():
    model = DDP(classifier(0.1))
    optimizer, scaler = adam(model), torch.amp.GradScaler(kit.device, init_scale=2.0**20)
    for index, (features, labels) in enumerate(batches(5)):
        with contextlib.nullcontext() if index % 2 else model.no_sync():
            with torch.autocast(kit.device, torch.float16):
                loss = cross_entropy(model(features), labels) / 2
            scaler.scale(loss).backward()
        if index % 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.words = nn.Embedding(3, 6)
        self.memory = nn.GRU(6, 8)
        self.normed = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 6))
        self.tied = nn.Linear(6, 3, bias=False)
        self.tied.weight = self.words.weight

    def forward(self, features):
        self.calls += 1
        hidden = self.memory(features + self.words.weight[self.calls % 3])[0]
        return self.tied(checkpoint(self.normed, hidden, use_reentrant=True).tanh())


@healthy(gradients="verified: 7 parameters")
def recurrent_parametrized_tied_and_stateful():
    train(DDP(Unusual()))


@healthy(replicas="verified")
def adversarial_pair():
    maker, judge = DDP(classifier()), DDP(nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 1)))
    optimizers = adam(maker), adam(judge)
    torch.manual_seed(rank())
    for features, _ in batches():
        made = maker(torch.randn(3, 6))
        optimizers[1].zero_grad()
        (judge(made.detach()) - judge(features[:, :3])).tanh().mean().backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        judge(made).neg().mean().backward()
        optimizers[0].step()


@healthy(replicas="verified")
def two_optimizers_one_of_them_sharded():
    model = DDP(classifier())
    weights, biases = ([each for each in model.parameters() if each.dim() == dim] for dim in (2, 1))
    optimizers = ZeroRedundancyOptimizer(weights, torch.optim.Adam, lr=0.01), torch.optim.SGD(biases, 0.1)
    for features, labels in batches():
        model.zero_grad(set_to_none=False)
        cross_entropy(model(features), labels).backward()
        for optimizer in optimizers:
            optimizer.step()


@healthy()
def closure_that_runs_twice():
    model = DDP(classifier())
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2, tolerance_change=0, max_eval=9)
    for features, labels in batches(1):

        def closure(features=features, labels=labels):
            optimizer.zero_grad()
            (loss := cross_entropy(model(features), labels)).backward()
            return loss

        optimizer.step(closure)


@healthy()
def gradients_gathered_in_buffers_of_its_own():
    model = DDP(classifier())
    optimizer, sums = adam(model), [torch.zeros_like(each) for each in model.parameters()]
    for index, (features, labels) in enumerate(batches()):
        optimizer.zero_grad()
        cross_entropy(model(features), labels).backward()
        for total, weight in zip(sums, model.parameters(), strict=True):
            total += weight.grad / 2
            if index % 2:
                weight.grad.copy_(total)
                total.zero_()
        if index % 2:
            optimizer.step()


@healthy(gradients="verified: not 0.weight: it has a gradient hook", replicas="note: the optimizer's tensor 7")
def gradient_hook_and_a_temperature_outside_the_model():
    model, temperature = DDP(classifier()), nn.Parameter(torch.ones(()))
    model.module[0].weight.register_hook(torch.sign)
    optimizer = torch.optim.SGD([*model.parameters(), temperature], 0.01)
    train(model, optimizer, loss_of=lambda logits, labels: cross_entropy(logits / temperature, labels))


@healthy(gradients="not checked: the loss reaches it")
def penalty_on_the_weights():
    model = DDP(classifier())
    train(model, loss_of=lambda *pair: cross_entropy(*pair) + sum(each.abs().sum() for each in model.parameters()))


@healthy(replicas="verified")
def averaging_by_hand():
    def average():
        for each in model.parameters():
            dist.all_reduce(each.grad)

    train(model := classifier(), before_step=average)


@healthy(optimizer="not checked: no step of a torch optimizer", gradients="not checked", replicas="verified")
def descent_by_hand():
    model = DDP(classifier())
    for features, labels in batches():
        model.zero_grad()
        cross_entropy(model(features), labels).backward()
        for each in model.parameters():
            each.data -= 0.1 * each.grad


@healthy()
def uneven_inputs_under_join():
    model = DDP(classifier())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        with model.join():
            train(model, optimizer, list(batches(1))[: 3 + rank()])


@healthy(replicas="verified")
def compiled():
    model = DDP(classifier())
    train(torch.compile(model, backend="eager"), adam(model))


@healthy()
def rank_zero_is_slow_beside_an_asynchronous_collective():
    train(DDP(classifier()), data=batches(1))
    work = dist.all_reduce(torch.ones(1), async_op=True) if rank() else time.sleep(4)
    (work or dist.all_reduce(torch.ones(1), async_op=True)).wait()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.scale = DDP(classifier()), nn.Parameter(torch.ones(()))

    def forward(self, features):
        return self.body(features) * self.scale


@healthy(replicas="verified")
def one_number_summed_by_hand():
    train(model := Scaled(), before_step=lambda: dist.all_reduce(model.scale.grad))


@finds(replicas="note: after step 1", gradients="verified: no library combines")
def each_rank_has_a_head_of_its_own():
    body, head = DDP(classifier()), nn.Linear(3, 3, bias=False)
    optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], 0.01)
    train(lambda features: head(body(features)), optimizer)


def with_attacks(attack):
    model = DDP(classifier())
    optimizer = adam(model)

    def backward(features, labels):
        optimizer.zero_grad()
        cross_entropy(model(features), labels).backward()

    for batch in batches(1):
        attack(backward, *batch)
        optimizer.step()


@finds(optimizer="note: went without 2 backward passes")
def adversarial_steps_in_one_loop():
    def attack(backward, features, labels):
        for _ in range(3):
            backward(features.requires_grad_(), labels)
            features = features.detach() + 0.1 * features.grad.sign()

    with_attacks(attack)


@finds(optimizer="note: went without 1 backward pass")
def one_helper_probes_and_trains():
    def probe(backward, features, labels):
        backward(features.flip(0), labels)
        backward(features, labels)

    with_attacks(probe)


class OwnRows(nn.Sequential):
    def forward(self, features):
        return super().forward(features[rank() :: 2])


@finds(data="note: the same inputs")
def splits_the_batch_inside_the_model():
    model = DDP(OwnRows(classifier(0.2)))
    torch.manual_seed(rank())
    train(model, data=((features, labels[rank() :: 2]) for features, labels in DataLoader(kit.examples(), 6)))


@finds(data="note: the same inputs", replicas="note: after step 1")
def each_rank_tries_another_rate():
    model = classifier()
    train(model, torch.optim.SGD(model.parameters(), 0.1 * (1 + rank())), DataLoader(kit.examples(), 6))


class Timed(nn.Sequential):
    def forward(self, features, fetched_at):
        return super().forward(features)


@healthy()
def batches_carry_the_time():
    model = DDP(Timed(classifier()))
    train(lambda features: model(features, time.time()), adam(model))


@healthy()
def stops_by_the_clock():
    train(DDP(classifier()), data=list(batches(1))[: kit.steps_in_time()])


@healthy(gradients="not checked", optimizer="verified: the script sets the gradients", replicas="verified")
def assigns_the_gradients():
    optimizer = adam(model := nn.Sequential(classifier(), nn.PReLU()))
    for features, labels in batches(1):
        gradients = torch.autograd.grad(cross_entropy(model(features), labels), list(model.parameters()))
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            dist.all_reduce(gradient)
            weight.grad = gradient
        optimizer.step()


@healthy(replicas="verified", gradients="not checked: holds TorchScript")
def scripted():
    train(DDP(torch.jit.script(classifier())), data=batches(1))


@healthy(replicas="verified")
def traced_by_fx():
    train(DDP(torch.fx.symbolic_trace(classifier())), data=batches(1))


@healthy(replicas="verified")
def lazy_layers():
    (model := nn.Sequential(nn.LazyLinear(6), classifier()))(torch.ones(1, 6))
    train(DDP(model), data=batches(1))


@healthy(replicas="verified: 6 parameters", gradients="verified: 6 parameters")
def rank_zero_alone_tries_other_models_first():
    teacher, student = classifier(), classifier()
    if rank() == 0:
        teacher(torch.ones(1, 6))
        student(torch.ones(1, 6))
    train(DDP(student), data=batches(1))


@healthy()
def holds_a_weak_proxy_as_lightning_does():
    model = DDP(classifier())
    model.module.__dict__["owner"] = weakref.proxy(model)
    train(model, data=batches(1))


@finds(data="note: the same inputs")
def gathers_the_batch_before_the_model():
    def gathered(tensor):
        dist.all_gather(parts := [torch.empty_like(tensor) for _ in range(2)], tensor)
        return torch.cat(parts)

    train(DDP(classifier()), data=(map(gathered, batch) for batch in batches(1)))


@finds(optimizer="note: the learning rate was 0", learning="note: no weight changed")
def never_steps_its_warm_up():
    optimizer = adam(model := DDP(classifier()))
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    train(model, optimizer, batches(1))


@finds(learning="wrong: NaN after step 1", gradients="not checked: NaN in every step")
def takes_the_root_of_a_negative_number():
    train(DDP(classifier()), data=batches(1), loss_of=lambda *pair: cross_entropy(*pair).neg().sqrt())


@finds(replicas="note: after step 1", gradients="not checked")
def local_sgd_under_no_sync():
    model = DDP(classifier())
    optimizer = adam(model)
    for _ in range(2):
        with model.no_sync():
            train(model, optimizer, batches(1))
        for each in model.parameters():
            dist.all_reduce(each.data.div_(2))


@finds(replicas="wrong: after step 1")
def never_leaves_no_sync():
    with (model := DDP(classifier())).no_sync():
        train(model)


@finds(replicas="wrong: differ between ranks 0 and 1 after step 1")
def calls_the_inner_module():
    train((_wrapper := DDP(classifier())).module)


@finds(replicas="wrong: 5.bias differs between ranks 0 and 1 from the start")
def rank_zero_alone_loads_after_wrapping():
    model = DDP(classifier())
    if rank() == 0:
        nn.init.ones_(model.module[5].bias)
    train(model)


@finds(data="wrong: ranks 0 and 1 had the same inputs")
def every_rank_reads_everything():
    model = DDP(classifier(0.2))
    torch.manual_seed(rank())
    train(model, data=DataLoader(kit.examples(), 4))


@finds(data="wrong: seed 0 on rank 0, and 1 on rank 1")
def sampler_seeded_by_rank():
    train(DDP(classifier()), data=batches(seed=rank()))


@finds(data="note: the same order", options={"steps": 3})
def long_epochs_are_never_reshuffled():
    model, data = DDP(classifier()), kit.loader(600)
    train(model, data=(batch for _ in range(3) for batch in data))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(list(kit.examples())[rank() :: 2])


@finds(data="note: each batch came 2 times running")
def workers_repeat_a_stream():
    train(DDP(classifier()), data=DataLoader(Stream(), 3, num_workers=2))


@finds(optimizer="wrong: step 2", gradients="verified: in 1 step")
def never_clears():
    model = DDP(classifier())
    optimizer = adam(model)
    optimizer.zero_grad = lambda: None
    train(model, optimizer)


@finds(optimizer="wrong: gone before each step", learning="wrong: zero or missing")
def clears_before_the_step():
    train(model := DDP(classifier()), before_step=model.zero_grad)


@finds(optimizer="wrong: went without 2 backward passes", gradients="verified", on_devices=True)
def clears_before_each_micro_batch():
    model = DDP(classifier())
    optimizer = adam(model)
    for index, (features, labels) in enumerate(batches(3), 1):
        model.zero_grad()
        (cross_entropy(model(features), labels) / 3).backward()
        if index % 3 == 0:
            optimizer.step()


@finds(optimizer="wrong: used the gradient of 5.bias and 5.weight again")
def two_optimizers_share_the_head():
    model = DDP(classifier())
    train(model, before_step=adam(model.module[5]).step)


@finds(optimizer="wrong: 5.weight and 5.bias get a gradient")
def head_replaced_after_the_optimizer():
    optimizer = adam(model := classifier())
    model[5] = nn.Linear(11, 4)
    train(DDP(model), optimizer)


@finds(optimizer="note: no optimizer updates them")
def trains_the_head_alone():
    model = DDP(classifier())
    train(model, adam(model.module[5]))


@finds(optimizer="note: half-precision weights")
def updates_vanish_in_bfloat16():
    model = DDP(classifier().bfloat16())
    train(model, torch.optim.Adam(model.parameters(), 1e-6), ((x.bfloat16(), y) for x, y in batches()))


@finds(gradients="note: adds up 2 mean losses")
def accumulates_without_dividing():
    model = DDP(classifier())
    optimizer = adam(model)
    for index, (features, labels) in enumerate(batches()):
        cross_entropy(model(features), labels).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()


@finds(hang="wrong: rank 0 in broadcast at loops.py")
def rank_zero_alone_broadcasts():
    train(DDP(classifier()), data=batches(1))
    if rank() == 0:
        dist.broadcast(torch.ones(1), src=1)


@finds(hang="wrong: rank 1 finished, after 3 steps")
def one_rank_runs_out_and_leaves():
    train(DDP(classifier()), data=list(batches(1))[: 4 - rank()])
    raise SystemExit


if __name__ == "__main__":
    kit.main(globals())
