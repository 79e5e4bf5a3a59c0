"""What every fix promises, whatever its fault."""

import contextlib
import functools
import gc
import importlib
import inspect
import random
import sys
from types import CodeType, FunctionType, ModuleType, SimpleNamespace

import pytest
import torch

import safe_modules
from safe_modules._check.upstream_names import RELIES_ON
from safe_modules._runtime import events
from safe_modules._runtime.functions import layers
from safe_modules.engine import upstream
from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.registry import Registry
from safe_modules.fixes import CATALOGUE, COMPANIONS
from safe_modules.fixes._repro import Warnings, ranks
from safe_modules.repro import TIMEOUT_SECONDS, ground_of, load_repro
from safe_modules.testing import run_ranks
from scenarios import require_nvme

RECORDS = {fix.id: fix for fix in (*CATALOGUE, *COMPANIONS)}
EACH_FIX = pytest.mark.parametrize("fix", CATALOGUE, ids=lambda fix: fix.id)

# They do their target's work in its place, and cannot honour an argument that they do not know. Stock then runs.
STEP_ASIDE = {
    "accelerate.fsdp-clip-subset",
    "accelerate.fsdp-optimizer-resume",
    "accelerate.gather-dict",
    "deepspeed.zero-linear-dim",
    "deepspeed.zero-linear-replacement",
    "torch.clip-mixed-gradients",
    "torch.gloo-reduce-scatter-op",
    "transformers.tp-norm-gradients",
}
MODELS_CALL = "ConvertOutputsToFp32.__call__"  # Its arguments are the model's, and not upstream's to add to.


@pytest.fixture(scope="module", autouse=True)
def libraries():
    for fix in RECORDS.values():
        for wanted in (*fix.hooks, *fix.relies_on):
            with contextlib.suppress(*[ImportError] * bool(wanted.new_in or wanted.gone_in)):
                importlib.import_module(wanted.module)


def in_a_fork(function, *args):
    return run_ranks(function, 1, *args, backend=None, timeout=TIMEOUT_SECONDS)[0]


def exists(wanted):
    if getattr(wanted, "only_in_range", False) and upstream.may_be_missing(wanted):
        return False
    try:
        upstream.check_target(wanted) if isinstance(wanted, Hook) else upstream.check_names(wanted)
    except (upstream.Missing, KeyError):
        return False
    return True


def targets(fixes):
    """What stands at each place that these fixes wrap."""
    places = {hook.path: upstream.find_target(hook) for fix in fixes for hook in fix.hooks if exists(hook)}
    return {path: vars(owner)[name] for path, (owner, name) in places.items()}


def layers_over(stock):
    """By place, how many of our functions lie over the library's own."""
    functions = {path: getattr(each, "__func__", each) for path, each in targets(RECORDS.values()).items()}
    depth = {path: len(list(layers(function))) for path, function in functions.items()}
    own = {path: len(list(layers(getattr(each, "__func__", each)))) for path, each in stock.items()}
    return {path: depth[path] - own[path] for path in stock if depth[path] != own[path]}


def wanted_places():
    """Those of the fixes that are active now, each wrapped once."""
    on = [RECORDS[entry.id] for entry in sys.modules["safe_modules"].status() if entry.state == "active"]
    selected = {entry.id for entry in sys.modules["safe_modules"].status() if entry.state != "disabled"}
    selected |= {"all", *(fix_id.partition(".")[0] for fix_id in selected)}
    companions = [fix for fix in COMPANIONS if selected & ({each.id for each in fix.serves} or {fix.library})]
    return dict.fromkeys(targets([*on, *companions]), 1)


def _undo_in_any_order(seed):
    stock, selected = targets(RECORDS.values()), [fix.id for fix in CATALOGUE]
    random.Random(seed).shuffle(selected)
    while selected:
        safe_modules.patch_all(only=selected, strict=True)
        assert layers_over(stock) == wanted_places()
        selected.pop()
    safe_modules.unpatch_all()
    assert targets(RECORDS.values()) == stock


@pytest.mark.parametrize("seed", range(2))
def test_fixes_can_be_undone_in_any_order(seed):
    in_a_fork(_undo_in_any_order, seed)


def _import_anew():
    stock = targets(RECORDS.values())
    safe_modules.patch_all(strict=True)
    for name in [name for name in sys.modules if name.partition(".")[0] == "safe_modules"]:
        del sys.modules[name]
    second = importlib.import_module("safe_modules")
    second.patch_all(strict=True)
    assert layers_over(stock) == wanted_places()
    second.unpatch_all()
    assert targets(RECORDS.values()) == stock


def test_a_second_copy_of_the_package_takes_over_from_the_first():
    in_a_fork(_import_anew)


@contextlib.contextmanager
def renamed(module, owner_path, names):
    """As a release would that calls these by other names."""
    parent, last, owner = None, None, sys.modules[module]
    for last in filter(None, owner_path.split(".")):
        parent, owner = owner, getattr(owner, last)
    holders = [owner, *getattr(owner, "__mro__", type(owner).__mro__)[:-1]]
    with pytest.MonkeyPatch.context() as patch:
        for holder, name in ((holder, name) for holder in holders for name in names):
            if name in getattr(holder, "__annotations__", ()):
                patch.delitem(holder.__annotations__, name)
            if name in getattr(holder, "__dict__", ()):
                try:
                    patch.delattr(holder, name)
                except TypeError:  # A type that is written in C.
                    others = {other: None for other in dir(owner) if other not in names and not other.startswith("__")}
                    patch.setattr(parent, last, SimpleNamespace(**others))
        members = [member for holder in holders if isinstance(holder, type) for member in vars(holder).values()]
        for function in _functions([owner, *members]) if not isinstance(owner, ModuleType) else ():
            patch.setattr(function, "__code__", _without(function.__code__, names))
        yield


def _functions(values):
    found = []
    while values:
        value = values.pop()
        value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
        if isinstance(value, FunctionType) and value not in found:
            found.append(value)
            values += [vars(value).get("__wrapped__"), *gc.get_referents(*value.__closure__ or ())]
    return found


def _without(code, names):
    def rename(all_names):
        return tuple(f"{name}_renamed" if name in names else name for name in all_names)

    constants = tuple(_without(each, names) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_names=rename(code.co_names), co_varnames=rename(code.co_varnames), co_consts=constants)


def _rename_each(fix):
    """Returns how many names it tried."""
    changes = [
        (h.module, *h.target.rpartition(".")[::2]) for h in fix.hooks if exists(h) and not upstream.may_be_missing(h)
    ]
    for wanted in (wanted for wanted in fix.relies_on if not upstream.may_be_missing(wanted)):
        changes += [(wanted.module, wanted.owner, choices) for choices in wanted.names.replace("?", "").split()]
    registry, warnings = Registry([fix], {}), Warnings()
    registry.apply({fix.id}, strict=True)
    for module, owner, choices in changes:
        registry.apply(set(), strict=False)
        with renamed(module, owner, choices.split("|")):
            registry.apply({fix.id}, strict=False)
            (entry,) = registry.status()
            assert entry.state == "incompatible" and entry.detail in warnings.text, (owner, choices, entry)
            assert not registry._sites
    return len(changes)


@pytest.mark.parametrize("fix", RECORDS.values(), ids=RECORDS)
def test_each_declared_name_is_checked_when_the_fix_is_installed(fix):
    assert in_a_fork(_rename_each, fix) or fix.only_where_targets_exist


@pytest.mark.check
@pytest.mark.parametrize("wanted", RELIES_ON, ids=lambda wanted: wanted.names.split()[0])
def test_the_names_that_the_check_reads_exist(wanted):
    importlib.import_module(wanted.module)
    upstream.check_names(wanted)


def _probe(fix, name, wrapper):
    """Another patcher's wrappers, on all of the fix's targets."""
    record = Fix(id=f"{fix.library}.{name}", kinds=(), added_in="", symptom="", cause="", remedy="", affected="")
    record.acts_together = True  # So that its assertions are not taken for trouble.
    for hook in {hook.path: hook for hook in fix.hooks if exists(hook) and hook.target != MODELS_CALL}.values():
        record.wraps(hook.module, hook.target)(functools.partial(wrapper, hook.path))
    registry = Registry([record], {})
    registry.apply({record.id}, strict=bool(record.hooks))
    return registry


def _check_under_a_newer_upstream(fix):
    is_armed = []

    def take_argument(path, original, /, *args, added_upstream=False, **kwargs):
        assert added_upstream or not is_armed, f"the wrapper of {path} dropped an argument"
        return original(*args, **kwargs)

    for site in _probe(fix, "takes", take_argument)._sites.values():
        with contextlib.suppress(ValueError):  # A method written in C++ has none.
            parameters = list(inspect.signature(site.function).parameters.values())
            if not any(each.kind is each.VAR_KEYWORD for each in parameters):
                added = inspect.Parameter("added_upstream", inspect.Parameter.KEYWORD_ONLY, default=False)
                site.function.__signature__ = inspect.Signature([*parameters, added])
    only = [fix.id, *getattr(ground_of(load_repro(fix.id)), "mended_by", ())]
    safe_modules.patch_all(only=only, strict=True)
    safe_modules.patch_all(only=only, strict=True)
    importlib.reload(safe_modules).patch_all(only=only, strict=True)
    _probe(fix, "passes", lambda _, original, /, *args, **kwargs: original(*args, **kwargs | {"added_upstream": True}))
    is_armed.append(True)
    ranks.run_ranks = lambda function, *args, **options: run_ranks(
        functools.partial(_on_rank, function), *args, **options
    )
    return load_repro(fix.id)("cpu")


def _on_rank(function, *args):
    result = function(*args)
    assert not [entry for entry in safe_modules.status() if entry.state == "incompatible"]
    assert all(events.kinds_made(fix.id) <= set(fix.kinds) for fix in CATALOGUE)
    assert not _held_by_our_modules()
    return result


def _held_by_our_modules():
    """The users' objects to which strong references lead from our globals."""
    users = (
        torch.nn.Module,
        torch.nn.Parameter,
        torch.optim.Optimizer,
        torch.utils.data.DataLoader,
        torch.utils.data.Sampler,
    )
    ours = [module for name, module in sys.modules.items() if name.startswith("safe_modules.") and "repro" not in name]
    pending, seen, held = [value for module in ours for value in vars(module).values()], set(), []
    while pending:
        value = pending.pop()
        if id(value) in seen or issubclass(type(value), ModuleType | type):
            continue
        seen.add(id(value))
        if issubclass(type(value), users):
            held.append(type(value).__name__)
        elif type(value) is FunctionType:
            pending += value.__closure__ or () if (value.__module__ or "").startswith("safe_modules.") else ()
        else:
            pending += gc.get_referents(value)
    return held


@EACH_FIX
def test_the_repro_after_patching_twice_a_reload_and_an_argument_added_upstream(fix):
    """Its ranks also check that nothing stood down, made an undeclared intervention, or is kept alive."""
    if fix.fault.startswith("nvme-"):
        require_nvme("cpu")
    load_repro(fix.id)
    right, figure = in_a_fork(_check_under_a_newer_upstream, fix)
    assert right or fix.id in STEP_ASIDE, figure


def test_the_search_for_what_is_kept_alive_finds_it(monkeypatch):
    monkeypatch.setitem(events._kinds, "leak", [torch.nn.Identity()])
    assert _held_by_our_modules() == ["Identity"]
