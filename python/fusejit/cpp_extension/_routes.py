"""Tries the cache, and then each route in turn."""

from __future__ import annotations

import itertools
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

from fusejit import _native
from fusejit._errors import CompileError, InvalidArgumentError, NotCachedError
from fusejit._runtime.settings import settings
from fusejit.cpp_extension._image import Image
from fusejit.cpp_extension._installed import changes_since
from fusejit.cpp_extension._plan import Key, Plan
from fusejit.cpp_extension._request import NO_REFUSAL, RefusalError, Refusals, Request
from fusejit.cpp_extension._tools import describe_cxx, find_cxx, identify_tools

ROUTES = ("nvrtc", "hybrid", "nvcc", "torch")
_LEFT_TO_TORCH = "it was left to torch's own build, which fusejit does not keep"


class _Loaded(NamedTuple):
    image: Image
    module: ModuleType | str


_modules: dict[tuple[tuple[str, bytes], ...], _Loaded] = {}


class _Misfits:
    """Stored builds that have the right key, and yet did not serve."""

    def __init__(self, plan: Plan, tools: str) -> None:
        self._plan, self._tools = plan, tools
        self.outdated: list[Image] = []
        self.refusals: list[RefusalError] = []

    def describe(self) -> str:
        """Lines for the end of a miss's report."""
        lines = [f"A bundle's build does not load: {refusal}" for refusal in self.refusals]
        if names := min(map(self._changed_headers, self.outdated), key=len, default=[]):
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            lines.append(f"The installed headers that differ: {', '.join(names[:5])}{more}")
        return "".join(f"\n  {line}" for line in lines)

    def _changed_headers(self, image: Image) -> list[str]:
        search, is_builder = self._plan.search_path(image.route), image.tools == self._tools
        return [
            name
            for name, digests in image.installed["headers"].items()
            if changes_since({**image.installed, "headers": {name: digests}}, search, is_builder)
        ]


def choose_routes(given: str | Sequence[str] | None) -> list[str]:
    origin = "FUSEJIT_EXTENSION_ROUTES" if given is None else "routes"
    given = os.environ.get(origin) or ROUTES if given is None else given
    names = given.replace(",", " ").split() if isinstance(given, str) else list(given)
    if not names or not set(names) <= set(ROUTES):
        raise InvalidArgumentError(
            f"{origin} is {given!r}; name some of nvrtc, hybrid, nvcc and torch"
        )
    return [route for route in ROUTES if route in names]


def _label(module: Any, route: str, reason: str) -> Any:
    if isinstance(module, ModuleType):
        vars(module).update(__fusejit_route__=route, __fusejit_reason__=reason)
    return module


def _warn(message: str) -> None:
    modules = (
        frame.f_globals.get("__package__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    ours = len(list(itertools.takewhile(lambda package: package == __package__, modules)))
    warnings.warn(f"fusejit: {message}", RuntimeWarning, stacklevel=ours + 1)


def warn_left_to_torch(name: str, reason: str) -> None:
    _warn(f"{name} is left to torch's own build, which is slow; {reason}")


def refused_error(name: str, refusals: Refusals) -> CompileError:
    log = [refusal.log for refusal in refusals.values()][-1]
    return CompileError(f"Error building extension '{name}': {refusals.explain()}\n{log}".rstrip())


class Loader:
    """One call of load or load_inline."""

    def __init__(self, name: str, routes: list[str], with_torch: Callable[[], Any]) -> None:
        self._name = name
        self._routes = routes
        self._with_torch = with_torch
        self._refusals = Refusals()

    def load(self, make_request: Callable[[], Request]) -> Any:
        if self._routes == ["torch"]:
            return self._load_with_torch("it is the only route allowed")
        try:
            plan = Plan(make_request())
        except RefusalError as refusal:
            self._refusals.update({route: refusal for route in self._routes if route != "torch"})
        else:
            return self._find_or_build(plan)
        return self._leave_to_torch(self._reason())

    def _find_or_build(self, plan: Plan) -> Any:
        """If installed headers differ from those of the entry under a key, the differences make the
        next key. So machines with the same headers agree on it, and no entry replaces another."""
        key, tools = plan.key(self._routes), identify_tools(plan.request.with_cuda)
        misfits = _Misfits(plan, tools)
        if module := self._open_bundled(plan, key, tools, misfits):
            return module
        while True:
            image: Image | None
            if (loaded := _modules.get(tuple(key))) is not None:
                image = loaded.image
                if not (changes := _changes_since(image, plan, tools)):
                    return _use(key, loaded)
            else:
                try:
                    artifact = _native.Artifact(key, tools, True)
                except NotCachedError as error:
                    raise NotCachedError(f"{error}{misfits.describe()}") from None
                try:
                    image = _stored_image(artifact)
                    if image is None or not (changes := _changes_since(image, plan, tools)):
                        return self._open_or_build(plan, key, tools, artifact, image, misfits)
                finally:
                    artifact.end_turn()
            misfits.outdated.append(image)
            key = [*key, (f"installed headers {len(key)}", changes.encode())]

    def _open_bundled(self, plan: Plan, key: Key, tools: str, misfits: _Misfits) -> Any:
        """None unless a named bundle has a build that suits this machine. That may lie under a
        later key of the chain, which a machine without the headers could not work out."""
        for bundled in _native.bundled_keys(key):
            loaded = _modules.get(tuple(bundled))
            if loaded is not None and not _changes_since(loaded.image, plan, tools):
                return _use(bundled, loaded)
            for image in map(Image.decode, _native.bundled_builds(bundled, tools)):
                if _changes_since(image, plan, tools):
                    misfits.outdated.append(image)
                    continue
                try:
                    module = _label(image.open(self._name), image.route, image.reason)
                except RefusalError as refusal:
                    misfits.refusals.append(refusal)
                    continue
                _modules[tuple(bundled)] = loaded = _Loaded(image, module)
                return _use(bundled, loaded)
        return None

    def _open_or_build(
        self,
        plan: Plan,
        key: Key,
        tools: str,
        artifact: _native.Artifact,
        image: Image | None,
        misfits: _Misfits,
    ) -> Any:
        if image is not None and image.route == "torch":
            if image.tools == tools:
                return self._leave_to_torch(image.reason)
        elif image is not None and (module := self._open_cached(image)):
            return _use(key, _Loaded(image, module))

        if miss := _native.describe_bundles_miss(key, tools):
            _warn(f"{self._name} is built anew, though a bundle has it.{miss}{misfits.describe()}")
        if (built := self._build(plan)) is not None:
            (image, module), untracked = built
            if untracked:
                _warn(f"{self._name} is not cached, because its key cannot cover {untracked}")
                _native.record_unpackable(self._name, "it reads files that no key can cover")
                return module
            image.tools = tools
            _store(artifact, image, plan)
            return _use(key, _Loaded(image, module))

        from fusejit.cpp_extension import _builds  # A warm load does not need it.

        artifact.end_turn()
        installed = _builds.record_refused(plan)
        result = self._leave_to_torch(self._reason())
        if all(refusal.is_lasting for refusal in self._refusals.values()):
            _store(artifact, Image("torch", installed, reason=self._reason(), tools=tools), plan)
        return result

    def _open_cached(self, image: Image) -> Any:
        """None if it must be built again, as when another machine's libraries are newer."""
        try:
            return _label(image.open(self._name), image.route, image.reason)
        except RefusalError as refusal:
            if settings()["compile"] != "off":
                return None
            problem = f"compiling is off, and the cached {self._name} does not load: {refusal}"
            raise NotCachedError(problem) from None

    def _build(self, plan: Plan) -> tuple[_Loaded, str] | None:
        """None if no route of ours builds it. Also gives what it read that cannot be tracked."""
        from fusejit.cpp_extension._attempts import build_first  # A warm load does not need it.

        built = build_first(
            plan, self._routes, self._refusals, lambda image: image.open(self._name)
        )
        if built is None:
            return None
        image, module, untracked = built
        return _Loaded(image, _label(module, image.route, image.reason)), untracked

    def _reason(self) -> str:
        return self._refusals.explain()

    def _leave_to_torch(self, reason: str) -> Any:
        if "torch" not in self._routes:
            raise refused_error(self._name, self._refusals)
        warn_left_to_torch(self._name, reason)
        return self._load_with_torch(reason)

    def _load_with_torch(self, reason: str) -> Any:
        result = _label(self._with_torch(), "torch", reason)
        _native.record_unpackable(self._name, _LEFT_TO_TORCH)
        return result


def _changes_since(image: Image, plan: Plan, tools: str) -> str:
    return changes_since(image.installed, plan.search_path(image.route), image.tools == tools)


def _use(key: Key, loaded: _Loaded) -> ModuleType | str:
    _native.record_extension(key)
    return _modules.setdefault(tuple(key), loaded).module


def _stored_image(artifact: _native.Artifact) -> Image | None:
    if not (data := artifact.found()):
        return None
    image = Image.decode(data)
    image.reason = artifact.log().decode(errors="replace") or image.reason
    return image


def _store(artifact: _native.Artifact, image: Image, plan: Plan) -> None:
    sources = [(name, file.text.encode("latin-1")) for name, file in plan.snapshot.files.items()]
    log = b""
    if image.reason != NO_REFUSAL:  # It may quote the source, so it stays on this machine.
        log = image.reason.encode(errors="replace")
        image = replace(image, reason="the machine that built it chose this route")
    artifact.store(image.encode(), *describe_cxx(find_cxx()), sources, log, image.route == "torch")
