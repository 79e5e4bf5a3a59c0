"""The record of a fault, and the hooks that repair it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from safe_modules._runtime import signals
from safe_modules._runtime.events import Kind, Reporter, is_being_traced
from safe_modules._runtime.functions import untraced, untraced_itself

Function = TypeVar("Function", bound=Callable[..., Any])


class Names(NamedTuple):
    """Upstream names that are no public interface, and that a fix reads, sets or calls."""

    module: str

    owner: str
    """A class in the module, or a function, or nothing for the module itself.

    A class has its members, and the attributes that its methods set. A function has its parameters, and what it sets.
    """

    names: str
    """Split by spaces. `a|b` is one thing that releases name differently.

    `a?` is an attribute that a class's constructor does not always set: the fix must know that an object has it.
    """

    new_in: str | None = None
    """Releases before this one may lack them."""

    gone_in: str | None = None
    """This release and later ones may lack them."""


class Hook(NamedTuple):
    """One upstream function or method, and what runs in its place."""

    module: str
    """The submodule that defines the target. A lazy package's own module may be discarded after its import."""

    target: str
    """`function` or `Class.method`."""

    wrapper: Callable[..., Any]
    """Called as `wrapper(original, *args, **kwargs)`. It passes on the arguments that it does not know."""

    parameters: tuple[str, ...] = ()
    """The target's leading parameters, in order, as far as the wrapper relies on them."""

    new_in: str | None = None
    gone_in: str | None = None
    """As for `Names`. On any other release, a target that is missing makes the fix incompatible."""

    only_in_range: bool = False
    """Releases outside that range have something else by this name, or do not have the fault. They are left alone."""

    outermost: bool = False
    """Runs around the other wrappers of its target. Among those, a fix is inside the ones after it in the catalogue."""

    prepare: Callable[[Callable[..., Any]], object] | None = None
    """Called with `wrapper`, and with the function that takes the target's place, before they are installed."""

    is_guarded: bool = True
    """Off for a wrapper that does all its own work through `Fix.attempt`, which spares each call two frames."""

    @property
    def path(self) -> str:
        return f"{self.module}.{self.target}"


class Moment(NamedTuple):
    """Something that several fixes wait for, such as "Trainer resumes"."""

    hooks: tuple[Hook, ...]
    """The places where it happens in different releases. Each wrapper takes a listener before the original."""

    relies_on: tuple[Names, ...] = ()

    def or_(self, other: Moment) -> Moment:
        return Moment(self.hooks + other.hooks, self.relies_on + other.relies_on)


class Callback(NamedTuple):
    """A listener that the library calls by itself, where it has a public way to register one."""

    register: Names
    """The module's function that takes the listener, and returns a handle with `remove()`."""

    listener: Callable[..., None]


class Fix(Reporter):
    """A fault's record. Its wrappers follow it in its file, are attached to it, and report through it."""

    def __init__(
        self,
        *,
        id: str,
        kinds: tuple[Kind, ...],
        added_in: str,
        symptom: str,
        cause: str,
        remedy: str,
        affected: str = "",
        links: tuple[str, ...] = (),
        log_lines: tuple[str, ...] = (),
        shared_lines: tuple[str, ...] = (),
        relies_on: tuple[Names, ...] = (),
        changes_results: bool = False,
        acts_together: bool = False,
        only_where_targets_exist: bool = False,
        serves: tuple[Fix, ...] = (),
    ) -> None:
        """
        Args:
            id: `<library>.<fault>`. The repro and the diff are named after the fault.
            kinds: The interventions that it makes.
            added_in: The release of ours that added it.
            affected: The releases known to have the fault. A fix gets it from the sweep's runs, and does not say it.
            log_lines: Words by which `explain` knows the fault in a log, with `...` for what varies. For an error
                that has many causes, put words from its traceback and a line break first. ` && ` joins words that
                must all be in the log, or with a `!` must not. Together they tell this fault from all others.
            shared_lines: In the same form: errors that other faults give too, for which it is only a candidate.
            relies_on: Checked as each module is imported. If one is missing, the whole fix stays off.
            changes_results: Where it repairs, stock may have gone on, to other numbers.
            acts_together: Its wrappers keep in step with other ranks, so one rank cannot stand down by itself, and
                their errors end the job. An unexpected error in any other fix turns that fix off, with a warning.
            only_where_targets_exist: The fault came or went with its first target, so a release that may lack the
                target is sound.
            serves: For a companion: it is on whenever one of these is, rather than any fix of its library.
        """
        super().__init__(id)
        self.id, self.kinds, self.added_in = id, kinds, added_in
        self.library, _, self.fault = id.partition(".")
        self.symptom, self.cause, self.remedy = symptom, cause, remedy
        self.affected, self.links = affected, links
        self.log_lines, self.shared_lines = log_lines, shared_lines
        self.relies_on, self.changes_results, self.acts_together = relies_on, changes_results, acts_together
        self.only_where_targets_exist, self.serves = only_where_targets_exist, serves

        self.stand_down: Callable[[Exception], None] | None = None
        """The engine sets it for as long as the fix is on."""

        self.hooks: tuple[Hook, ...] = ()
        self.entry: tuple[Hook, ...] = ()
        """The first hook, or those of the first moment. The fix is active once one of them is installed."""
        self.callbacks: tuple[Callback, ...] = ()
        self.is_needed: Callable[[], bool] | None = None
        self.probed_module: str | None = None
        """Set it where the probe looks into another module than the first hook's. The record must rely on that one."""

    def wraps(self, module: str, target: str, *parameters: str, **options: Any) -> Callable[[Function], Function]:
        """Decorates a wrapper. The arguments are those of `Hook`."""

        def attach(wrapper: Function) -> Function:
            self._attach(Hook(module, target, wrapper, parameters, **options))
            return wrapper

        return attach

    def precedes(self, module: str, target: str, *parameters: str, **options: Any) -> Callable[[Function], Function]:
        """Decorates a listener that only looks. It gets the arguments of each call of the target, before the call."""

        def attach(listener: Function) -> Function:
            def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
                self.attempt(listener, *args, **kwargs)
                return original(*args, **kwargs)

            self.looks_at(module, target, *parameters, **options)(wrapper)
            return listener

        return attach

    def looks_at(self, module: str, target: str, *parameters: str, **options: Any) -> Callable[[Function], Function]:
        """Decorates a wrapper that only looks, through `attempt`. The record must rely on `UNTRACED`."""
        return self.wraps(module, target, *parameters, prepare=_keep_out_of_graphs, is_guarded=False, **options)

    def attempt(self, step: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        """Run a step of this fix, on any thread, unless it is off or dynamo is tracing. An error turns the fix off."""
        if not is_being_traced() and (stand_down := self.stand_down) is not None:
            try:
                step(*args, **kwargs)
            except Exception as error:
                signals.pass_on(error)
                stand_down(error)

    def on(self, moment: Moment) -> Callable[[Function], Function]:
        """Decorates a listener."""

        def attach(listener: Function) -> Function:
            self._attach(*(hook._replace(wrapper=functools.partial(hook.wrapper, listener)) for hook in moment.hooks))
            self.relies_on += moment.relies_on
            return listener

        return attach

    def hears(self, register: Names) -> Callable[[Function], Function]:
        """Decorates a `Callback`'s listener. It is not called in code that dynamo traces."""

        def attach(listener: Function) -> Function:
            self.callbacks += (Callback(register, listener),)
            self.relies_on += (register,)
            return listener

        return attach

    def probe(self, is_needed: Callable[[], bool]) -> Callable[[], bool]:
        """Decorates a test of the library, run with no RNG, device or collective before the first hook is installed.

        It returns `False` only on evidence that the fault is repaired, and raises if it cannot tell.
        """
        self.is_needed = is_needed
        return is_needed

    def _attach(self, *hooks: Hook) -> None:
        self.entry = self.entry or hooks
        self.hooks += hooks


def _keep_out_of_graphs(wrapper: Callable[..., Any]) -> None:
    untraced_itself(wrapper)
    untraced(Fix.attempt)


def arguments_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """A call's arguments by name, so that a wrapper need not repeat its target's list. Defaults are not filled in."""
    import inspect  # Slow to import, but any library that we patch has done so already.

    # Not `bind`: a decorator may take more than the signature shows, and a wrong call is the library's to refuse.
    return dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs
