"""Jobs that learn nothing, or less than they seem to, and right jobs that look like them."""

import threading

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, DistributedSampler

from check.programs import kit
from check.programs.kit import adam, batches, classifier, finds, healthy, rank, train


@finds(learning="wrong: NaN from the start", gradients="not checked: NaN")
def never_initialized():
    nn.init.constant_((model := classifier())[3].weight, torch.nan)
    train(DDP(model), data=batches(1))


@finds(learning="wrong: every gradient was zero", gradients="not checked: every gradient is zero")
def the_loss_is_a_constant():
    train(DDP(classifier()), loss_of=lambda logits, _: logits[:, :1].log_softmax(1).mean())


@finds(learning="note: every gradient was zero", options={"steps": 3})
def rewards_are_all_equal_at_first():
    model = DDP(classifier())
    optimizer = adam(model)
    for step, batch in enumerate(batches()):
        train(model, optimizer, [batch], loss_of=lambda *pair, step=step: cross_entropy(*pair) * (step > 4))


@healthy(learning="verified")
def transitions_that_are_forbidden_for_good():
    model = classifier()
    nn.init.constant_(model[5].bias[2:], -torch.inf)
    train(DDP(model), loss_of=lambda logits, labels: cross_entropy(logits, labels % 2))


class Detached(nn.Sequential):
    def forward(self, features):
        return self[1](self[0](features).detach())


@finds(learning="note: 0.bias and 0.weight got no gradient")
def a_layer_is_detached():
    train(DDP(Detached(nn.Linear(6, 6), classifier()), find_unused_parameters=True))


def with_evaluations(goes_back):
    model = DDP(classifier(0.2))
    optimizer = adam(model)
    for step, batch in enumerate(batches()):
        train(model, optimizer, [batch])
        if step % 3 == 2:
            with torch.no_grad():
                model.eval()(batch[0])
            model.train(goes_back)


@healthy(learning="verified")
def evaluates_now_and_then():
    with_evaluations(True)


@finds(learning="wrong: ever since its first evaluation")
def stays_in_eval_mode():
    with_evaluations(False)


@finds(learning="note: is trained in eval mode")
def never_leaves_eval_mode():
    train(DDP(classifier(0.2).eval()), data=batches(1))


def draws(seed, head_start=0, size=4096):
    data, generator = kit.examples(size), torch.Generator().manual_seed(seed)
    return [data[torch.randint(size, (4,), generator=generator)] for _ in range(16 + head_start)][head_start:]


@healthy(data="verified: batches and examples differ")
def draws_batches_as_nanogpt_does():
    train(DDP(classifier()), data=draws(rank()))


@finds(data="wrong: 2 batches apart")
def draws_them_from_one_seed_after_an_evaluation():
    train(DDP(classifier()), data=draws(0, head_start=2 * (rank() == 0)))


@finds(data="note: before either began to repeat itself")
def each_rank_shuffles_everything():
    order = torch.Generator().manual_seed(rank())
    train(DDP(classifier()), data=DataLoader(kit.examples(), 4, shuffle=True, generator=order))


@healthy()
def a_tiny_dataset_for_three_epochs():
    data = DataLoader(rows := kit.examples(32), 4, sampler=DistributedSampler(rows))
    train(DDP(classifier()), data=(each for epoch in range(3) for each in data.sampler.set_epoch(epoch) or data))


@finds(data="note or verified", options={"ranks": 4})
def ranks_begin_at_even_distances_in_one_cycle():
    cycle = list(DataLoader(kit.examples(128), 4))
    train(DDP(classifier()), data=(cycle[(8 * rank() + step) % 32] for step in range(25)))


@healthy()
def infers_shapes_on_the_meta_device():
    with torch.no_grad():
        nn.Linear(6, 3, device="meta")(torch.ones(1, 6, device="meta"))
    train(DDP(classifier()), data=batches(1))


@healthy()
def passes_its_features_round_a_ring():
    def pass_them_on():
        work = dist.isend(torch.ones(2, 2), 1 - rank())
        dist.recv(torch.empty(2, 2), 1 - rank())
        work.wait()

    train(DDP(classifier()), data=batches(1), before_step=pass_them_on)


@finds(learning="note: ever since its first evaluation")
def goes_on_with_rollouts_and_no_dropout():
    model = DDP(classifier(0.2))
    optimizer = adam(model)
    for step, batch in enumerate(batches()):
        if step > 2:
            with torch.no_grad():
                model.eval()(batch[0])
        train(model, optimizer, [batch])


@finds(learning="verified: changed over", options={"ranks": 1}, optimizer="not checked or note")
def steps_each_layer_in_backward_beside_a_dummy_optimizer():
    for each in (model := classifier()).parameters():
        own = torch.optim.SGD([each], 0.1)
        each.register_post_accumulate_grad_hook(lambda _, own=own: own.step() or own.zero_grad())
    train(model, torch.optim.SGD([torch.ones(1, 1)], 0.1))


@finds(data="note or verified")
def ranks_swap_their_shards_in_each_epoch():
    shards = list(DataLoader(kit.examples(32), 4))
    train(DDP(classifier()), data=[each for epoch in (0, 1) for each in shards[(rank() + epoch) % 2 :: 2]])


def under_accelerate(data, divisor=1):
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), classifier()
    model, optimizer, data = accelerator.prepare(model, adam(model), data)
    for features, labels in data:
        with accelerator.accumulate(model):
            accelerator.backward(cross_entropy(model(features), labels) / divisor)
            optimizer.step()
            optimizer.zero_grad()


@finds(data="wrong: has already taken this rank's share")
def prepares_a_loader_that_has_a_sampler():
    under_accelerate(kit.loader(96))


@finds(gradients="note: by 2 twice")
def divides_the_loss_as_accelerate_does():
    under_accelerate(DataLoader(kit.examples(48), 3), divisor=2)


class Reduced(nn.Sequential):
    """As a data-parallel wrapper that hangs its hooks on the autograd nodes."""

    def __init__(self, *layers):
        super().__init__(*layers)
        self.nodes = [torch.autograd.graph.get_gradient_edge(each).node for each in self.parameters()]
        self.lock, self.worker = threading.Lock(), threading.Thread(target=print)

    def forward(self, features):
        with self.lock:
            return super().forward(features)

    def reduce(self, averages):
        for each in self.parameters():
            dist.all_reduce(each.grad)
            each.grad /= 2 if averages(each) else 1


@healthy(replicas="verified")
def a_reducer_that_holds_nodes_and_a_lock():
    train(model := Reduced(classifier()), before_step=lambda: model.reduce(lambda each: True))


@finds(gradients="wrong: about 2 times", cause="adds up the ranks' gradients for some")
def a_reducer_that_sums_the_biases():
    train(
        model := Reduced(nn.Linear(6, 6, bias=False), classifier()),
        before_step=lambda: model.reduce(lambda x: x.dim() > 1),
    )


class Split(nn.Sequential):
    def forward(self, features):
        dist.all_reduce(total := (part := super().forward(features)).detach().clone())
        return total + part - part.detach()


def split_by_hand(seed):
    torch.manual_seed(seed)
    train(Split(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3, bias=False)), data=DataLoader(kit.examples(), 4))


@finds(replicas="note: stay equal in Split.0.weight", data="note or wrong")
def shards_that_were_seeded_alike():
    split_by_hand(0)


class Tf32(TorchDispatchMode):
    """Does to a CPU's products what a GPU does to its own, and is as little to be seen by the replay."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            args = *args[:-2], *(((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32) for x in args[-2:])
        return op(*args, **kwargs or {})


@healthy()
def multiplies_in_tf32():
    torch.set_float32_matmul_precision("high")
    layers = [each for size in (6, 512, 512) for each in (nn.Linear(size, 512), nn.ReLU())]
    model = DDP(nn.Sequential(*layers, nn.Linear(512, 3)))
    optimizer = adam(model)
    for features, labels in list(DataLoader(kit.examples(1024), 256))[rank() :: 2]:
        with Tf32():
            cross_entropy(model(features), labels).backward()
        optimizer.step()
        optimizer.zero_grad()


class OnlyHalf(nn.Sequential):
    def forward(self, features):
        assert features.dtype == torch.bfloat16, "as flash attention does"
        return super().forward(features)


@healthy()
def runs_only_in_half_precision():
    model = DDP(OnlyHalf(classifier()).bfloat16())
    train(model, data=((features.bfloat16(), labels) for features, labels in batches(1)))


@finds(needs="cuda", on_devices=True, options={"ranks": 1}, learning="verified")
def captures_its_step_in_a_cuda_graph():
    torch.backends.cudnn.benchmark = True
    model, (features, labels) = classifier(), next(batches())
    optimizer, graph = torch.optim.Adam(model.parameters(), 0.01, capturable=True), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        train(model, optimizer, [(features, labels)] * 3)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        train(model, optimizer, [(features, labels)])
    while True:
        graph.replay()


@finds(hang="wrong: after 3 steps")
def hangs_patched_too():
    train(DDP(classifier()), data=list(batches())[: 3 + 2 * rank()])


if __name__ == "__main__":
    kit.main(globals())
