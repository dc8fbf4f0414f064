"""Reading the core's measurements: is an adapter in the result, lost, or there twice?"""

from collections.abc import Sequence

from lorabake import _core
from lorabake._base.reports import Verdict

LOST_BELOW = 0.6
DOUBLED_ABOVE = 1.5
# Rounding noise moves `kept`, much so in a small tensor. A verdict must stand this many standard errors clear of it.
STANDARD_ERRORS = 3


def verdict(share: _core.Share | None) -> Verdict | None:
    """None where nothing was measured."""
    if share is None or share.kept is None:
        return None
    doubt = STANDARD_ERRORS * (share.standard_error or 0)
    if share.kept + doubt < LOST_BELOW:
        return "lost"
    if share.kept - doubt > DOUBLED_ABOVE:
        return "doubled"
    # Present means that it can be told from both nothing and twice.
    is_clear = share.kept - doubt > 0 and share.kept + doubt < 2 and LOST_BELOW <= share.kept <= DOUBLED_ABOVE
    return "present" if is_clear else "inconclusive"


def affected_tensors(names: Sequence[str], shares: Sequence[_core.Share], finding: Verdict) -> list[str]:
    """The tensors with this verdict, if they are too many to be chance: one in twenty of those measured."""
    measured = [(name, found) for name, share in zip(names, shares, strict=True) if (found := verdict(share))]
    affected = [name for name, found in measured if found == finding]
    return affected if 20 * len(affected) >= len(measured) else []
