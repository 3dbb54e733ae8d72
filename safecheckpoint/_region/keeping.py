"""What the user is told when a region cannot be replayed."""

from __future__ import annotations

from .._base.errors import Obstacle, Site, warn_once
from .._options import Options


def announce_kept(site: Site, options: Options, obstacle: Obstacle) -> None:
    if options.on_keep == "raise":
        raise site.refusal(
            'it would have to keep its activations, which on_keep="raise" and --strict forbid',
            obstacle,
        )
    message = (
        f"{site}, keeps its activations because {obstacle.cause}. "
        f"Such a call runs as a plain one, and saves no memory. To save it, {obstacle.fix}."
    )
    warn_once(site, obstacle.cause, message)


def announce_repeated(site: Site, options: Options, obstacle: Obstacle, why: str) -> None:
    """It cannot be kept either."""
    problem = f"it cannot keep its activations, as {why}"
    if options.on_keep == "raise":
        raise site.refusal(f"it cannot be replayed, and {problem}", obstacle)
    message = (
        f"{site}: {obstacle.cause}. That will happen again in the backward, as with torch's "
        f"checkpoint, because {problem}. To avoid it, {obstacle.fix}."
    )
    warn_once(site, obstacle.cause, message)
