"""The engine knows no particular fault, so these tests give it a small library of their own."""

import copy
import importlib
import inspect
import pickle
import signal
import sys
import threading

import pytest

from safe_modules._runtime.events import _logged, no_way_back
from safe_modules.engine.fix import Fix, Hook, Names
from safe_modules.engine.registry import Registry

CORE = """
def double(x):
    return 2 * x

calls = []

def checked(x):
    calls.append(x)
    return 1 / x

listeners = []

def listen(listener):
    listeners.append(listener)
    return type("Handle", (), {"remove": lambda self: listeners.remove(listener)})()

class Scaler:
    def __init__(self):
        self._factor = 3

    def triple(self, x):
        return 3 * x

    @staticmethod
    def halve(x):
        return x / 2
"""


def add_one(original, /, *args, **kwargs):
    return original(*args, **kwargs) + 1


DOUBLE = Hook("toy.core", "double", add_one, parameters=("x",))
METHODS = (Hook("toy.core", "Scaler.triple", add_one), Hook("toy.core", "Scaler.halve", add_one))


@pytest.fixture
def patch(tmp_path, monkeypatch):
    """Turns on a fix with the given hooks, for a library `toy` that is not imported yet."""
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy" / "__init__.py").write_text("__version__ = '2.1'; from toy.core import Scaler, double")
    (tmp_path / "toy" / "core.py").write_text(CORE)
    (tmp_path / "toy" / "extra.py").write_text("def other(): return 0")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))

    _logged.clear()

    def apply(*hooks, strict=False, **options):
        registry = Registry([record("toy.fault", *hooks, **options)], {"toy": ()})
        registry.apply({"toy.fault"}, strict)
        return registry

    yield apply
    for name in ("toy", "toy.core", "toy.extra"):
        sys.modules.pop(name, None)


def record(fix_id, *hooks, is_needed=None, **options):
    fix = Fix(id=fix_id, kinds=(), added_in="", symptom="", cause="", remedy="", affected="", **options)
    for hook in hooks:
        how = {name: getattr(hook, name) for name in ("new_in", "gone_in", "only_in_range", "outermost")}
        fix.wraps(hook.module, hook.target, *hook.parameters, **how)(hook.wrapper)
    fix.is_needed = is_needed
    return fix


def state(registry):
    return next(iter(registry.status())).state


def toy():
    return importlib.import_module("toy")


def results():
    return toy().double(2), toy().core.double(x=2), toy().Scaler().triple(2), toy().Scaler().halve(2)


@pytest.mark.parametrize("import_first", [False, True])
def test_patches_once_in_either_order_and_undoes(patch, import_first):
    finders = list(sys.meta_path)
    if import_first:
        toy()
    registry = patch(DOUBLE, *METHODS)
    assert state(registry) == ("active" if import_first else "pending")
    assert results() == (5, 5, 7, 2)
    registry.apply({"toy.fault"}, strict=False)
    assert (state(registry), results()) == ("active", (5, 5, 7, 2))

    original = toy().double.__wrapped__
    registry.apply(set(), strict=False)
    assert (state(registry), results()) == ("disabled", (4, 4, 6, 1))
    assert toy().double is toy().core.double is original
    assert sys.meta_path == finders


def test_wrappers_look_like_their_targets(patch):
    patch(DOUBLE, *METHODS)
    assert str(inspect.signature(toy().double)) == "(x)"
    assert pickle.loads(pickle.dumps(toy().double)) is toy().double
    assert pickle.loads(pickle.dumps(toy().Scaler().triple))(2) == copy.deepcopy(toy().Scaler().triple)(2) == 7
    assert type(toy().core.__loader__) is type(toy().core.__spec__.loader) is importlib.machinery.SourceFileLoader


def test_a_reloaded_module_is_patched_again(patch):
    registry = patch(DOUBLE)
    importlib.reload(toy().core)
    assert (state(registry), toy().core.double(2)) == ("active", 5)


def test_two_import_hooks_can_watch_one_module(patch):
    registries = patch(DOUBLE), patch(DOUBLE)
    assert toy().double(2) == 6
    assert [state(registry) for registry in registries] == ["active", "active"]


def test_undo_under_another_patchers_wrapper_passes_through(patch):
    registry = patch(DOUBLE)
    ours = toy().double
    theirs = toy().core.double = lambda x: 10 * ours(x)
    assert (state(registry), theirs(2)) == ("active", 50)
    registry.apply(set(), strict=False)
    assert toy().core.double is theirs
    assert theirs(2) == 40


def test_a_replaced_wrapper_is_reported_and_can_be_put_back(patch):
    registry = patch(DOUBLE)
    toy().core.double = lambda x: 20
    assert state(registry) == "displaced"
    registry.apply({"toy.fault"}, strict=False)
    assert (state(registry), toy().core.double(2)) == ("active", 21)


BROKEN = {
    "toy.core.gone does not exist": Hook("toy.core", "gone", add_one),
    "toy.gone does not exist": Hook("toy.gone", "double", add_one),
    "takes (self, x), not (self, y": Hook("toy.core", "Scaler.triple", add_one, parameters=("self", "y")),
}


@pytest.mark.parametrize("import_first", [False, True])
@pytest.mark.parametrize("reason", BROKEN)
def test_a_fix_that_cannot_apply_stands_down_whole_and_warns_once(patch, caplog, reason, import_first):
    if import_first:
        toy()
    registry = patch(DOUBLE, BROKEN[reason])
    assert results() == (4, 4, 6, 1)
    registry.apply({"toy.fault"}, strict=False)
    assert (state(registry), results()) == ("incompatible", (4, 4, 6, 1))
    assert len(caplog.messages) == 1
    assert reason in caplog.messages[0]
    assert reason in str(registry.status())
    with pytest.raises(RuntimeError, match="cannot apply"):
        registry.apply({"toy.fault"}, strict=True)


@pytest.mark.parametrize(
    ("new_in", "gone_in", "is_wrapped"), [("2", "2.2", True), ("2.2", None, False), ("1", "2.1", False)]
)
def test_a_hook_for_some_releases_leaves_the_same_name_alone_on_others(patch, new_in, gone_in, is_wrapped):
    library = toy()
    registry = patch(DOUBLE._replace(new_in=new_in, gone_in=gone_in, only_in_range=True), only_where_targets_exist=True)
    assert (state(registry), library.double(1)) == (("active", 3) if is_wrapped else ("not needed", 2))


def test_strict_raises_from_a_later_import(patch):
    patch(Hook("toy.core", "gone", add_one), strict=True)
    with pytest.raises(RuntimeError, match="gone does not exist"):
        toy()


@pytest.mark.parametrize(
    ("releases", "is_excused"),
    [({"new_in": "2.10"}, True), ({"new_in": "2.1"}, False), ({"gone_in": "2"}, True), ({"gone_in": "3"}, False)],
)
def test_what_is_missing_is_excused_only_in_the_releases_that_the_record_names(patch, releases, is_excused):
    gone = Hook("toy.gone", "double", add_one, **releases)
    registries = [
        patch(DOUBLE, gone),
        patch(DOUBLE, relies_on=(Names("toy.core", "Scaler", "_gone", **releases),)),
        patch(gone, only_where_targets_exist=True),
        patch(gone, DOUBLE),
    ]
    toy()
    expected = ["active", "active", "not needed"] if is_excused else ["incompatible"] * 3
    assert list(map(state, registries)) == [*expected, "incompatible"]


def test_a_fix_is_pending_until_its_first_hook_is_in_place(patch):
    registry = patch(Hook("toy.extra", "other", add_one), DOUBLE)
    toy()
    assert state(registry) == "pending"
    assert (importlib.import_module("toy.extra").other(), state(registry)) == (1, "active")


def test_a_name_in_a_module_that_comes_later_is_checked_then(patch):
    registry = patch(DOUBLE, relies_on=(Names("toy.core", "Scaler", "_factor|_other"), Names("toy.extra", "", "gone")))
    assert (toy().double(2), state(registry)) == (5, "active")
    importlib.import_module("toy.extra")
    assert (toy().double(2), state(registry)) == (4, "incompatible")


def test_wrappers_of_one_target_run_in_the_stated_order_and_leave_one_by_one(patch):
    def append(letter, **options):
        hook = Hook("toy.core", "double", lambda original, x: original(x) + letter, **options)
        return record(f"toy.{letter}", hook)

    original = toy().double
    registry = Registry([append("a", outermost=True), append("b"), append("c")], {"toy": ()})
    for letters in ("c", "bca", "ca", "a"):
        registry.apply({f"toy.{letter}" for letter in letters}, strict=True)
        assert toy().double("") == letters and toy().double.__wrapped__ is original


def test_a_module_whose_body_is_running_in_another_thread_is_patched_when_it_ends(patch, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "toy_barrier", threading.Barrier(2), raising=False)
    (tmp_path / "toy" / "core.py").write_text("import sys; sys.toy_barrier.wait(); sys.toy_barrier.wait()" + CORE)
    (thread := threading.Thread(target=toy)).start()
    sys.toy_barrier.wait()
    registry = patch(DOUBLE)
    sys.toy_barrier.wait()
    thread.join()
    assert (state(registry), toy().double(2)) == ("active", 5)
    assert type(toy().core.__spec__) is importlib.machinery.ModuleSpec


def trouble_before(original, x):
    return x.renamed


def trouble_after(original, x):
    return original(x).renamed


@pytest.mark.parametrize("wrapper", [trouble_before, trouble_after])
def test_trouble_gives_one_warning_and_the_library_runs_once(patch, caplog, wrapper):
    registry = patch(Hook("toy.core", "checked", wrapper), DOUBLE)
    assert [toy().core.checked(2), toy().core.checked(4), toy().double(2)] == [0.5, 0.25, 4]
    assert (toy().core.calls, state(registry), len(caplog.messages)) == ([2, 4], "incompatible", 1)
    assert "renamed" in caplog.messages[0] and "renamed" in str(registry.status())


def test_the_error_of_a_signal_handler_is_not_taken_for_our_trouble(patch):
    def preempt(*_):
        raise TimeoutError

    def interrupted(original, x):
        signal.raise_signal(signal.SIGUSR1)

    registry, previous = patch(Hook("toy.core", "checked", interrupted)), signal.signal(signal.SIGUSR1, preempt)
    try:
        with pytest.raises(TimeoutError):
            toy().core.checked(2)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert state(registry) == "active"


def refusing(original, x):
    raise record("toy.refusing").refusal("no", ZeroDivisionError)


def half_done(original, x):
    with no_way_back():
        return 1 / x


@pytest.mark.parametrize("wrapper", [add_one, refusing, half_done])
def test_the_librarys_errors_and_our_refusals_pass_through(patch, caplog, wrapper):
    registry = patch(Hook("toy.core", "checked", wrapper))
    with pytest.raises(ZeroDivisionError):
        toy().core.checked(0)
    assert (toy().core.calls, state(registry), caplog.messages) == ([0] * (wrapper is add_one), "active", [])


def test_a_fix_that_acts_together_with_other_ranks_does_not_stand_down_alone(patch):
    patch(Hook("toy.core", "checked", trouble_before), acts_together=True)
    with pytest.raises(AttributeError):
        toy().core.checked(2)


@pytest.mark.parametrize(("probe", "expected"), [(lambda: False, "not needed"), (lambda: 1 / 0, "incompatible")])
def test_a_probe_can_keep_a_fix_off(patch, probe, expected):
    registry = patch(DOUBLE, *METHODS, is_needed=probe)
    assert (results(), state(registry)) == ((4, 4, 6, 1), expected)


def test_a_listener_is_registered_once_falls_silent_in_trouble_and_leaves(patch, caplog):
    fix, heard = record("toy.fault", DOUBLE), []
    fix.hears(Names("toy.core", "", "listen"))(lambda x: heard.append(1 / x))
    registry = Registry([fix], {"toy": ()})
    registry.apply({"toy.fault"}, strict=False)
    listeners = toy().core.listeners
    registry.apply({"toy.fault"}, strict=False)
    (listener,) = listeners
    for x in (2, 0, 4):
        listener(x)
    assert heard == [0.5] and state(registry) == "incompatible" and len(caplog.records) == 1
    registry.apply(set(), strict=False)
    assert not listeners
