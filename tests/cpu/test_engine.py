"""The engine knows no particular fault, so these tests give it a small library of their own."""

import copy
import importlib
import inspect
import pickle
import sys

import pytest

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire
from safe_modules.engine.registry import Registry

CORE = """
def double(x):
    return 2 * x

class Scaler:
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
    (tmp_path / "toy" / "__init__.py").write_text("from toy.core import Scaler, double")
    (tmp_path / "toy" / "core.py").write_text(CORE)
    (tmp_path / "toy" / "extra.py").write_text("def other(): return 0")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))

    def apply(*hooks, strict=False, is_needed=None):
        registry = Registry([Fix("toy.fault", "", "", "", "", (), hooks, is_needed=is_needed)], {"toy": ()})
        registry.apply({"toy.fault"}, strict)
        return registry

    yield apply
    for name in ("toy", "toy.core", "toy.extra"):
        sys.modules.pop(name, None)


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


def test_strict_raises_from_a_later_import(patch):
    patch(Hook("toy.core", "gone", add_one), strict=True)
    with pytest.raises(RuntimeError, match="gone does not exist"):
        toy()


def test_optional_hooks_may_be_missing_but_not_all(patch):
    gone = Hook("toy.gone", "double", add_one, optional=True)
    late = Hook("toy.extra", "other", add_one, optional=True)
    some, none = patch(gone, late), patch(gone)
    toy()
    assert (state(some), state(none)) == ("pending", "incompatible")
    assert importlib.import_module("toy.extra").other() == 1
    assert state(some) == "active"


@pytest.mark.parametrize(("probe", "expected"), [(lambda: False, "not needed"), (lambda: 1 / 0, "incompatible")])
def test_a_probe_can_keep_a_fix_off(patch, probe, expected):
    registry = patch(DOUBLE, *METHODS, is_needed=probe)
    assert (results(), state(registry)) == ((4, 4, 6, 1), expected)


def test_only_the_first_intervention_is_logged(patch, caplog):
    registry = patch(DOUBLE)
    fire("toy.fault", "did 100% of it")
    fire("toy.fault", "did it again")
    assert caplog.messages == ["safe_modules: [toy.fault] did 100% of it"]
    assert [entry.fired for entry in registry.status()] == [2]
