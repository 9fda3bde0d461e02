"""Tries our ways to build an extension, from the quickest on, but for those that cannot help."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from fusejit.cpp_extension import _blame, _builds
from fusejit.cpp_extension._builds import Attempt
from fusejit.cpp_extension._headers import FULL, LIGHT, OWN
from fusejit.cpp_extension._image import Image
from fusejit.cpp_extension._plan import Plan
from fusejit.cpp_extension._request import RefusalError, Refusals
from fusejit.cpp_extension._tools import toolkit_of

_Opened = TypeVar("_Opened")

_THROUGH_NVRTC = [Attempt("nvrtc", OWN), Attempt("nvrtc", LIGHT), Attempt("hybrid", FULL)]


def build_first(
    plan: Plan, routes: Sequence[str], refusals: Refusals, open_image: Callable[[Image], _Opened]
) -> tuple[Image, _Opened, str] | None:
    """The first image that opens, if any, and what it read that cannot be tracked."""
    pending = [each for each in _THROUGH_NVRTC if each.route in routes]
    if "nvcc" in routes:
        split = {each.headers for each in pending} if _share_a_toolkit(plan) else set()
        pending += [Attempt("nvcc", headers, headers in split) for headers in (OWN, LIGHT, FULL)]
    while pending:
        attempt = pending.pop(0)
        try:
            image, untracked = _builds.build(plan, attempt)
        except RefusalError as refusal:
            refusals[attempt.route] = refusal
            pending = _worth_trying(pending, attempt, refusal, plan)
            continue
        image.reason = refusals.explain(attempt.route)
        try:
            return image, open_image(image), untracked
        except RefusalError as refusal:
            if attempt.headers.are_torchs and refusal.__cause__ is not None:
                raise refusal.__cause__ from None  # It ran, and may have registered operators.
            refusals[attempt.route] = refusal
            if not (plan.targets and attempt.may_split):
                _blame.raise_if_users_mistake(refusal, plan)
                pending = [each for each in pending if each.headers is not attempt.headers]
            pending = [each._replace(may_split=each.route != "nvcc") for each in pending]
            if _blame.is_users_symbol(refusal, plan):
                pending.sort(key=lambda each: each.route != "nvcc")
    return None


def _share_a_toolkit(plan: Plan) -> bool:
    try:
        return bool(plan.targets) and toolkit_of("nvcc").version == toolkit_of("nvrtc").version
    except RefusalError:
        return False


def _worth_trying(
    pending: list[Attempt], failed: Attempt, refusal: RefusalError, plan: Plan
) -> list[Attempt]:
    if refusal.about == "all":
        return [each for each in pending if (each.route == "nvcc") != (failed.route == "nvcc")]
    if refusal.about in ("unsplit source", "headers"):
        _blame.raise_if_users_mistake(refusal, plan, is_certain=failed.headers is FULL)
        return [each for each in pending if each.headers is not failed.headers]
    # Kernels see the same headers of torch's on both routes that have them.
    if refusal.about == "split" or (refusal.about == "device half" and failed.headers.are_torchs):
        return [each for each in pending if each.route == "nvcc"]
    if _blame.is_users(refusal.log, plan):  # nvcc is the quickest to confirm that.
        return sorted(pending, key=lambda each: each != Attempt("nvcc", OWN))
    return pending
