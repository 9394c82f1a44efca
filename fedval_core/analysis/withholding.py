"""Per-site results: which sites release theirs, and the scales on which they are pooled."""

from fedval_core.analysis.scheduler import Analysis, ask, shared
from fedval_core.analysis.scored import Scored
from fedval_core.protocol.queries import SiteSize, Stated
from fedval_core.statistics.values import Scale

POOLING_SCALES: dict[str, Scale] = {
    "auc": "logit",
    "oe_ratio": "log",
    "citl": "plain",
    "slope": "plain",
}


def site_statements(view: Scored) -> Analysis[Stated]:
    answers = yield from shared(
        (*view.path, "sites"), ask(SiteSize(view.model, view.population.sets))
    )
    sizes, able = answers.T
    return Stated(tuple(sizes.astype(int).tolist()), tuple((able == 1).tolist()), view.patients)


def may_release(events: float, patients: float, min_group: int) -> bool:
    return min(events, patients - events) >= 2 * min_group


def releasing(stated: Stated, min_group: int) -> list[bool]:
    """By site. The pooled total less the released results must not give anyone away.

    So a site that cannot release is never the only one to withhold, and the patients that no
    released result covers are none or at least `min_group`. The smallest sites provide the cover.
    """
    releases = list(stated.able)
    unable = sum(
        size > 0 and not able for size, able in zip(stated.sizes, stated.able, strict=True)
    )
    cover = sorted((size, site) for site, size in enumerate(stated.sizes) if releases[site])
    uncovered = stated.patients - sum(size for size, _ in cover)
    for taken, (size, site) in enumerate(cover if min_group > 1 else ()):
        if not (unable == 1 and taken == 0) and not 0 < uncovered < min_group:
            break
        releases[site] = False
        uncovered += size
    return releases
