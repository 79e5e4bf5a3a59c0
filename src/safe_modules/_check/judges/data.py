"""Do the ranks see different data, and the epochs a different order?"""

from __future__ import annotations

import itertools

from safe_modules._check.judges import Finding, count, examples, gravest, not_checked, note, verified, wrong
from safe_modules._check.judges.comparison import Moment, moments, number
from safe_modules._check.trace import Run, Step, Trace

_SHARD = "Give each rank its own share, with a DistributedSampler or a loader that accelerate has prepared."


def judge(run: Run, with_short_epochs: Run | None) -> Finding:
    if trouble := run.trouble("calls"):
        return not_checked(trouble)
    seen = [moment for moment in moments(run) if all(_batches(step) for step in moment.values())]
    orders = [_judge_order(each.trainers) for each in (run, with_short_epochs) if each is not None]
    orders.append(_judge_sharding(run))
    if not seen:
        return gravest([*orders, not_checked("no call of a model with tensors for inputs was seen")])
    if len(run.trainers) < 2:
        return gravest([*orders, _judge_repeats(run.trainers[0]), not_checked("one rank trains")])
    groups = {_same_batch(rank, step) for rank, step in seen[-1].items()}
    stages = run.stages()  # Only a pipeline's first stage reads the data.
    leaders = sorted(rank for rank in {min(group) for group in groups} & seen[-1].keys() if not stages[rank])
    found = [
        *(_judge_group(seen, group) for group in groups if len(group) > 1),
        *(_judge_pair(run, seen, *pair) for pair in itertools.combinations(leaders, 2)),
        _judge_examples([trace for trace in run.trainers if trace.rank in leaders]),
        _judge_seeds(run.trainers),
        *orders,
        _judge_repeats(run.trainers[0]),
    ]
    steps = count(number(seen[-1]), "step")
    if len(leaders) < 2 and all(len(group) == 1 for group in groups):
        return gravest([*found, not_checked("one rank feeds the others, which it sends tensors to")])
    if len(leaders) < 2:
        return gravest([*found, verified(f"the tensor-parallel ranks had the same inputs in each of {steps}")])
    return gravest([*found, verified(f"the batches and examples differ between {len(leaders)} ranks, over {steps}")])


def _batches(step: Step) -> list[int]:
    return [call.inputs for call in step.calls if call.inputs is not None]


def _same_batch(rank: int, step: Step) -> tuple[int, ...]:
    return max((layout.same_batch or (rank,) for layout in step.layouts.values()), key=len, default=(rank,))


def _judge_pair(run: Run, seen: list[Moment], one: int, other: int) -> Finding | None:
    shared = [set(_batches(moment[one])) & set(_batches(moment[other])) for moment in seen]
    if not all(shared):
        return None
    evidence = f"ranks {one} and {other} had the same inputs in each of {count(number(seen[-1]), 'step')}"
    is_all = all(set(_batches(moment[one])) == set(_batches(moment[other])) for moment in seen)
    if not is_all:
        if len(set().union(*shared)) <= len(shared[0]):
            return None  # A constant, such as the prompts of all classes.
        cause = "One input is the same on all ranks, such as noise that they draw from one seed."
        return note(
            evidence.replace("the same inputs", "some of the same inputs"), cause, "Seed each rank by its number."
        )
    traces = {trace.rank: trace for trace in run.trainers}
    losses = [[traces[rank].backwards[index].loss for index in seen[0][rank].backwards] for rank in (one, other)]
    draws = [[call.random_state for call in seen[0][rank].calls] for rank in (one, other)]
    is_one_model = all(moment[one].update.weights == moment[other].update.weights for moment in seen) or any(
        other in layout.peers for layout in seen[0][one].layouts.values()
    )
    # Equal inputs may still come with other targets, or be split inside the model. Then the losses differ, as they do
    # with each rank's own dropout.
    is_dropout_alone = draws[0] != draws[1] and all(call.keeps_rows for call in seen[0][one].calls)
    is_same_work = len(set(map(frozenset, shared))) > 1 and (losses[0] == losses[1] or is_dropout_alone)
    has_gathered_them = len({epoch.rank for trace in traces.values() for epoch in trace.epochs}) == len(traces)
    if is_one_model and is_same_work and not has_gathered_them:
        return wrong(evidence, "Every rank reads the same data in the same order, so all but one add nothing.", _SHARD)
    cause = "That is right if the script splits the model or the work by hand, or means to fit one batch."
    return note(evidence, cause, f"Otherwise: {_SHARD[0].lower()}{_SHARD[1:]}")


def _judge_examples(traces: list[Trace]) -> Finding | None:
    if len(traces) < 2:
        return None
    is_one_model = any(traces[1].rank in layout.peers for layout in traces[0].layouts.values())
    is_one_model |= traces[0].steps[-1].update.weights == traces[1].steps[-1].update.weights
    return examples.judge(traces[0], traces[1:], is_one_model)


def _judge_sharding(run: Run) -> Finding | None:
    if "sharded twice" not in run.facts:
        return None
    trains_on_it = any(trace.epochs for trace in run.trainers)
    return (wrong if trains_on_it else note)(
        "accelerate shards a loader whose DistributedSampler has already taken this rank's share",
        "Each epoch then misses the other shares of that share.",
        "Drop the sampler and pass shuffle=True, or do not prepare the loader.",
    )


def _judge_group(seen: list[Moment], group: tuple[int, ...]) -> Finding | None:
    for moment in seen:
        steps = [moment[rank] for rank in group if rank in moment]
        if len({tuple(_batches(step)) for step in steps}) > 1:
            calls = [step.calls[0] for step in steps]
            evidence = f"the ranks of one tensor-parallel group had different inputs in step {number(moment)}"
            cure = "Shard the data over the data-parallel dimension only, and seed the group's loaders alike."
            outputs = {call.common_output for call in calls}
            if calls[0].is_from_transformers or (len(outputs) == 1 and None not in outputs):
                return wrong(evidence, "Each layer then adds up parts of the results for different examples.", cure)
            return note(evidence, "That is right only if the plan takes inputs that are split.", cure)
    return None


def _judge_seeds(trainers: list[Trace]) -> Finding | None:
    firsts = {trace.rank: trace.epochs[0] for trace in trainers if trace.epochs and trace.epochs[0].replicas > 1}
    if len(seeds := {epoch.seed + epoch.epoch: rank for rank, epoch in firsts.items()}) < 2:
        return None
    (seed, rank), (other_seed, other_rank), *_ = seeds.items()
    return wrong(
        f"the DistributedSampler shuffles with seed {seed} on rank {rank}, and {other_seed} on rank {other_rank}",
        "Each rank takes its share of another order, so some examples come twice in an epoch and others never.",
        "Give the sampler the same seed and epoch on every rank.",
    )


def _judge_order(trainers: list[Trace]) -> Finding | None:
    epochs = trainers[0].epochs if trainers else []
    if len(epochs) > len({each.sampler for each in epochs}) and len({(each.seed, each.epoch) for each in epochs}) == 1:
        evidence = f"a shuffling DistributedSampler gave the same order in {count(len(epochs), 'epoch')}"
        return note(evidence, "Its epoch is never set.", "Call sampler.set_epoch(epoch) before each epoch.")
    return None


def _judge_repeats(trace: Trace) -> Finding | None:
    """Only a batch that comes twice running: a small dataset repeats too, but after all the others."""
    batches = [call.inputs for call in trace.calls]
    runs = [len(list(run)) for _, run in itertools.groupby(batches)]
    steps_differ = len(trace.backwards) == len(batches) and len({each.weights for each in trace.backwards}) > 1
    if len(runs) < 3 or min(runs[:-1]) < 2 or not steps_differ or any(s.update.usage.discarded for s in trace.steps):
        return None
    cause = "Each worker of a loader may be reading all of an IterableDataset."
    return note(f"each batch came {runs[0]} times running", cause, "Split the stream by get_worker_info().")
