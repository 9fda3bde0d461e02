"""Runs a forward whose row-wise work lies between calls of its children, from recorded steps."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from operator import is_
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusejit import _native
from fusejit._errors import FusionError
from fusejit._fuse.results import leaves_of
from fusejit._models._attempts import Layer, tensors_to_fuse
from fusejit._models._children import Path, changes, has_hooks, is_plain_leaf, redirected
from fusejit._models._reach import UnfitError, reason_for, warn_of_original
from fusejit._models._recorder import Recorder
from fusejit._models._steps import CONSTANTS, Step, as_function, structure
from fusejit._models._survey import Guesser, check_watch, operation_of, watch_for_steps

MAX_KEPT = 64
"""Of regions, of settings, and of a step's outcomes."""


class Stretch:
    """The steps from one outcome to the next."""

    def __init__(self, recorder: Recorder, before: Stretch | None, outcome: Hashable) -> None:
        done = before.keys if before else []
        self.keys: list[Hashable] = [each.key for each in recorder.steps]
        if self.keys[: len(done)] != done:
            raise UnfitError("it does not do the same each time")
        self.steps, self.calls = recorder.steps[len(done) :], recorder.calls
        self.outcomes: tuple[Hashable, ...] = (*before.outcomes, outcome) if before else ()
        self.after: dict[Hashable, Stretch] | None = None if recorder.has_ended else {}


class Setting:
    """What a forward does while its module, its globals and its arguments' kinds stay the same."""

    def __init__(self, guard: _native.Trace, asks_types: bool) -> None:
        self.guard, self.asks_types = guard, asks_types
        self.first: Stretch | None = None
        self.refusal = ""

    def check_unchanged(self, roots: tuple[Any, ...], tensors: Sequence[Tensor]) -> None:
        found = self.guard.gather(roots)
        if found is None or not all(map(is_, found[0], tensors)):
            raise UnfitError("one of its children changes something that it reads")


class Staged:
    def __init__(self, function: Callable[..., Any], label: str) -> None:
        self.__wrapped__, self.label = function, label
        self._settings: list[Setting] = []
        self._regions: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        roots = self.__wrapped__, (module, *args), kwargs
        if is_dynamo_compiling():
            return self._call_compiled(roots)
        is_on_gpu = args and type(args[0]) is Tensor and args[0].is_cuda
        if not (is_on_gpu or tensors_to_fuse(args, kwargs)):
            return self.__wrapped__(module, *args, **kwargs)
        try:
            setting, tensors = self._setting_for(roots)
            stretch, values = (
                setting.first or self._record(setting, roots, None, None),
                [module, *tensors],
            )
        except (UnfitError, FusionError) as error:
            warn_of_original(self.label, str(error))
            return self.__wrapped__(module, *args, **kwargs)
        while True:
            for step in stretch.steps:
                values.append(step.run(values))
            try:
                if stretch.after is None:
                    setting.check_unchanged(roots, tensors)
                    return values[-1]
                outcome = _outcome(values[-1]) if setting.asks_types else structure(values[-1])
                if (following := stretch.after.get(outcome)) is None:
                    setting.check_unchanged(roots, tensors)
                    following = self._record(setting, roots, stretch, outcome)
                stretch = following
            except UnfitError as error:
                reason = str(error)
                break
        warn_of_original(self.label, reason)
        return _resume(roots, [values[at] for at in stretch.calls])

    def _call_compiled(self, roots: tuple[Any, ...]) -> Any:
        from fusejit._fuse.compiled import SITES, add_site, gather

        name = add_site(self._site, roots)
        if not name:
            return self.__wrapped__(*roots[1], **roots[2])
        values = [roots[1][0], *gather(name, roots)[0]]
        for step in getattr(SITES, name).recorded:
            values.append(step.run(values))
            if values[-1] is None:  # Dynamo then runs the layer eagerly.
                raise FusionError(f"a child of {self.label} gives None")
        return values[-1]

    def _site(self, roots: tuple[Any, ...]) -> Any:
        """The compiler is left a forward that looks at sizes or types between its steps."""
        with suppress(Exception):
            watch = self.watch(roots)
            check_watch(watch)
            its = Guesser(watch, torch.empty(()), self.region)
            its.run(roots)
            if not (its.hindrance or "isinstance" in watch.builtins or any(its.guesses)):
                return SimpleNamespace(steps=tuple(map(tuple, watch.steps)), recorded=its.steps)
        return None

    def _setting_for(self, roots: tuple[Any, ...]) -> tuple[Setting, list[Any]]:
        for setting in self._settings:
            if found := setting.guard.gather(roots):
                if setting.refusal:
                    raise UnfitError(setting.refusal)
                return setting, found[0]
        watch = self.watch(roots)
        setting = Setting(watch.guard(), "isinstance" in watch.builtins)
        try:
            check_watch(watch)
            guesser = Guesser(watch, torch.empty_like(watch.tensors[0], device="meta"))
            with suppress(TypeError, ValueError, IndexError, AssertionError):  # By a wrong guess.
                guesser.run(roots)
            setting.refusal = guesser.hindrance
        except (UnfitError, FusionError) as error:
            setting.refusal = str(error)
        if setting.asks_types and type(_outcome(roots[1:])) is not tuple:
            setting.refusal = "it asks for the type of a tensor subclass"
        self._settings = [setting, *self._settings[:MAX_KEPT]]
        return self._setting_for(roots)

    def watch(self, roots: tuple[Any, ...]) -> Any:
        module, *given = leaves_of(roots[1:])
        for each in given:
            if not isinstance(each, (Tensor, *CONSTANTS)):
                raise UnfitError(f"it was given a {type(each).__name__}")
        for name, child in module.named_modules():
            if name and is_plain_leaf(child) and has_hooks(child):
                raise UnfitError(f"its {name} has hooks")
        return watch_for_steps(roots)

    def _record(
        self, setting: Setting, roots: tuple[Any, ...], before: Stretch | None, outcome: Hashable
    ) -> Stretch:
        outcomes = (*before.outcomes, outcome) if before else ()
        try:
            recorder = Recorder(self.watch(roots), outcomes, self.region, operation_of)
            recorder.run(roots)
            stretch = Stretch(recorder, before, outcome)
        except Exception as error:  # If the fault is the caller's, the original raises too.
            if isinstance(error, (UnfitError, FusionError)):
                setting.refusal = str(error)
            raise UnfitError(reason_for(error)) from None
        if before is None:
            setting.first = stretch
        else:
            before.after = dict([*[*(before.after or {}).items()][-MAX_KEPT:], (outcome, stretch)])
        return stretch

    def region(self, steps: list[Step], names: list[str]) -> Callable[..., Any]:
        key = tuple([each.key for each in steps])
        if key not in self._regions:
            if len(self._regions) >= MAX_KEPT:
                raise UnfitError(f"its settings have had over {MAX_KEPT} values")
            self._regions.setdefault(key, Layer(as_function(steps), self.label))
        return self._regions[key]


def _outcome(value: Any) -> Hashable:
    """To `isinstance`, a symbol is a plain tensor."""
    kinds = [type(each) for each in leaves_of(value) if isinstance(each, Tensor)]
    return next((each for each in kinds if each is not Tensor), None) or structure(value)


def _resume(roots: tuple[Any, ...], results: Sequence[Any]) -> Any:
    """The original, but for the calls of children that have been made already."""
    function, (module, *args), kwargs = roots
    rest = [*reversed(results)]

    def call(path: Path, child: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_inlined = len(args) == 1 and not kwargs and operation_of(child)
        return rest.pop() if rest and not is_inlined else child(*args, **kwargs)

    copy = redirected(module, call)
    try:
        return function(copy, *args, **kwargs)
    finally:
        vars(module).update(changes(module, copy))
