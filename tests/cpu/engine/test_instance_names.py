"""A declared attribute is one that every instance has, unless its record marks it with `?`.

The engine only sees that some method sets it. This reads the constructors, on whichever releases are installed.
"""

import ast
import functools
import importlib
import inspect
import textwrap

import pytest

from safe_modules._check.upstream_names import RELIES_ON
from safe_modules.engine import upstream
from safe_modules.fixes import CATALOGUE, COMPANIONS

DECLARED = sorted({*RELIES_ON, *(each for fix in (*CATALOGUE, *COMPANIONS) for each in fix.relies_on)}, key=str)


@functools.cache
def always_set(kind):
    """The attributes that every instance has once its constructor has returned."""
    return _set_by_method(kind.__mro__, "__init__", ()) | _set_by_method(kind.__mro__, "__post_init__", ())


@functools.cache
def _methods_of(kind):
    """From the class's source, since dynamo and DeepSpeed replace constructors."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    except (TypeError, OSError):
        return {}
    return {node.name: node for node in definition.body if isinstance(node, ast.FunctionDef)}


def _set_by_method(classes, method, callers, start=0):
    """`classes` are the instance's, and `start` is the place among them from which the method is looked up."""
    place = next((n for n, each in enumerate(classes) if n >= start and method in vars(each)), None)
    if place is None or (place, method) in callers:
        return frozenset()
    if (function := _methods_of(classes[place]).get(method)) is None:  # Written in C++, or made by `dataclass`.
        return frozenset(getattr(classes[place], "__dataclass_fields__", ()))

    def set_at(node):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            return {node.attr}
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
            return ()
        if node.func.attr == "__setattr__":
            return {getattr(node.args[0], "value", None)}
        starts = {each.__name__: n for n, each in enumerate(classes)} | {"self": 0, "super": place + 1}
        receiver = ast.unparse(node.func.value).partition("(")[0]
        if receiver not in starts:
            return ()
        return _set_by_method(classes, node.func.attr, (*callers, (place, method)), starts[receiver])

    at_returns = []
    at_end = _set_by(function.body, frozenset(), at_returns, set_at)
    return _common([*at_returns, at_end]) or frozenset()


def _common(paths):
    """`None` is a path that does not get this far."""
    reached = [each for each in paths if each is not None]
    return frozenset.intersection(*reached) if reached else None


def _set_by(statements, names, at_returns, set_at):
    for statement in statements:
        follow = functools.partial(_set_by, names=names, at_returns=at_returns, set_at=set_at)
        if isinstance(statement, ast.Return | ast.Raise):
            at_returns += [names] * isinstance(statement, ast.Return)
            return None
        if isinstance(statement, ast.If):
            names = _common([follow(statement.body), follow(statement.orelse)])
        elif isinstance(statement, ast.With):
            names = follow(statement.body)
        elif isinstance(statement, ast.Try):
            names = _common([follow(statement.body + statement.orelse), *(follow(h.body) for h in statement.handlers)])
        elif isinstance(statement, ast.For | ast.While):
            follow(statement.body)
        elif isinstance(statement, ast.Assign | ast.Expr) or getattr(statement, "value", None):
            names = names.union(*map(set_at, ast.walk(statement)))
        if names is None:
            return None
    return names


def only_on_some_instances(kind, names):
    choices = (each.split("|") for each in names.split() if not each.endswith("?"))
    return ["|".join(each) for each in choices if not any(hasattr(kind, n) or n in always_set(kind) for n in each)]


@pytest.mark.parametrize("wanted", [each for each in DECLARED if each.owner], ids=lambda wanted: wanted.owner)
def test_every_instance_has_what_is_declared_without_a_question_mark(wanted):
    importlib.import_module(wanted.module.partition(".")[0])
    if not upstream.may_be_missing(wanted):
        owner = functools.reduce(getattr, wanted.owner.split("."), importlib.import_module(wanted.module))
        assert not isinstance(owner, type) or not only_on_some_instances(owner, wanted.names)


class _Base:
    def __init__(self):
        self.inherited = 1


class _Sample(_Base):
    of_the_class = 1

    def __init__(self, is_lazy, is_bare):
        super().__init__()
        self._set_up()
        if is_lazy:
            self.on_both_branches = self.on_one_branch = 1
        else:
            self.on_both_branches = 2
        if is_bare:
            return
        self.after_a_return = 1

    def _set_up(self):
        self.by_a_helper = 1

    def run(self):
        self.on_first_use = 1


def test_it_tells_what_only_some_instances_have():
    sure, unsure = "of_the_class inherited by_a_helper on_both_branches", "on_one_branch after_a_return on_first_use"
    assert only_on_some_instances(_Sample, f"{sure} {unsure} on_first_use? inherited|gone") == unsure.split()
