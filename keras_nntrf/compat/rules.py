"""The rules by which each release turns data into a training.

A backup or a search must end as it began. So it stores the number of its rules, its edition, and
resumes under those. The rules are given to the code that reads rows, and then travel with the rows.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Rules:
    """Each field is a behaviour that some earlier edition lacks."""

    edition: int
    caps_outliers: bool = True
    scales_by_column_kind: bool = True  # otherwise every column gets variance 1
    reads_dates_in_text: bool = True
    merges_spellings: bool = True  # of categories, and counts blank labels as missing
    names_label_columns: bool = True
    stratifies_shuffled_groups: bool = True
    chooses_decay: bool = True  # otherwise "auto" is a constant
    ranks_with_large_k: bool = True  # otherwise a search's default k ends at 20 for every score
    samples_large_searches: bool = True
    steadies_decay: bool = True  # otherwise rounding can change which decay is chosen
    relates_rows: bool = True  # otherwise inner folds ignore groups, and copies can be split
    protects_rare_classes: bool = True  # in the choice of decay, and from being capped
    orders_ties: bool = True  # otherwise the earlier of two equally near rows is the neighbour
    tells_ticks_from_blanks: bool = True  # otherwise a column of one value and blanks is constant
    reads_published_tables: bool = True  # with units, months, times of day and a range of dates
    hands_on_sparse: bool = True  # otherwise an encoder's outputs are always dense


CURRENT_RULES = Rules(edition=3)
_FIRST_RULES = Rules(1, *[False] * (len(dataclasses.fields(Rules)) - 1))
_SECOND_RULES = Rules(
    edition=2,
    steadies_decay=False,
    relates_rows=False,
    protects_rare_classes=False,
    orders_ties=False,
    tells_ticks_from_blanks=False,
    reads_published_tables=False,
    hands_on_sparse=False,
)
_BY_EDITION = {rules.edition: rules for rules in (_FIRST_RULES, _SECOND_RULES, CURRENT_RULES)}


def stored_rules(header: Mapping[str, Any] | None) -> Rules:
    """The rules of a stored backup or search. Without one, a new job gets the current rules."""
    if header is None:
        return CURRENT_RULES
    edition = header.get("edition", 1)
    if edition not in _BY_EDITION:
        raise ValueError("This job was begun by a newer keras_nntrf. Upgrade the package.")
    return _BY_EDITION[edition]
