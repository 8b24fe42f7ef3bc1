"""The choice of the categories, words, units and missing-value notes that an encoder keeps."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_nntrf.backend import NUMPY
from keras_nntrf.backend.text import UNSPACED
from keras_nntrf.backend.text import split as split_into_words
from keras_nntrf.data import columns
from keras_nntrf.data.columns import Column, amounts
from keras_nntrf.data.columns.encodings import (
    Codes,
    Dates,
    Encoding,
    Number,
    Quantity,
    TargetEncoded,
    Texts,
    Words,
)

_COMMON_SHARE = 0.001  # the share of the rows that a category needs if there are too many
_FEWEST_FLAGS, _FLAGGED_SHARE = 12, 0.01  # with target encoding, which categories keep a flag
_MOST_LEVELS = 100_000  # the most categories that get target means of their own


@dataclasses.dataclass(frozen=True)
class Vocabularies:
    """A table encoder's settings, with methods that pick the categories and words to keep."""

    declared: Sequence[str]  # the columns that the user declared categorical
    max_categories: int
    min_frequency: int | float | None
    text: Sequence[str] | str | None
    missing_indicators: bool
    target_encoding: bool
    groups: np.ndarray | None = None  # if given, `min_frequency` counts these and not rows
    is_private: bool = False  # whether no row's number or date may be stored either

    def without_rare_notes(self, column: Column, encoding: Number | Quantity | Dates) -> Encoding:
        if not encoding.missing_cells:
            return encoding
        cells = columns.stripped_texts(column).ravel()
        frequent = self._frequent(
            [cell] if cell in encoding.missing_cells else [] for cell in cells
        )
        kept = tuple(cell for cell in encoding.missing_cells if cell in frequent)
        if not isinstance(encoding, Dates) and kept != encoding.missing_cells:
            encoding = dataclasses.replace(encoding, has_unlisted_notes=True)
        return dataclasses.replace(encoding, missing_cells=kept)

    def _frequent(self, rows: Iterable[Iterable[Any]]) -> set[Any]:
        """Return the values that occur in at least `min_frequency` rows, or groups if given."""
        holders, num_rows = collections.defaultdict(set), 0
        for num_rows, values in enumerate(rows, 1):
            for value in values:
                holders[value].add(num_rows if self.groups is None else self.groups[num_rows - 1])
        least = self.min_frequency or 1
        least = least * num_rows if isinstance(least, float) else least
        return {value for value, found in holders.items() if len(found) >= least}

    def words(self, column: Column) -> Words:
        texts = columns.as_texts(column).ravel()
        has_ngrams = any(map(UNSPACED.search, texts))
        rows = list(map(set, split_into_words(texts, has_ngrams)))
        if self.min_frequency is not None:
            frequent = self._frequent(rows)
            rows = [words & frequent for words in rows]
        return Words.of(rows, self.max_categories, has_ngrams)

    def quantity(
        self, column: Column, units: Iterable[str], found: Mapping[str, amounts.Amount]
    ) -> Quantity:
        """Build the encoding of a column of numbers in several units, keeping frequent units."""
        cells = columns.stripped_texts(column).ravel()
        frequent = self._frequent(
            [amounts.unit_key(found[cell].unit)] if cell in found else [] for cell in cells
        )
        kept = sorted(unit for unit in units if amounts.unit_key(unit) in frequent)
        return Quantity("quantity", tuple(kept), has_unlisted_notes=set(kept) != set(units))

    def replan(self, column: Column, encoding: Encoding) -> Encoding:
        """Learn an encoding's categories, words or date range anew from `column`'s values."""
        if isinstance(encoding, TargetEncoded):
            return self._with_target_means(column, self._levels(column, encoding.levels.kind))
        if isinstance(encoding, Codes):
            one_hot = dataclasses.replace(self, target_encoding=False)
            return one_hot.categories(column, encoding.kind)
        if isinstance(encoding, Words):
            found = self.words(column)
            return found if found.vocabulary else encoding
        if isinstance(encoding, Dates) and encoding.training_range is not None:
            return encoding.with_range_of(encoding.to_input(column))
        return encoding

    def categories(self, column: Column, kind: str) -> Encoding:
        """Build the one-hot or target encoding of a categorical column of the given `kind`."""
        if self.target_encoding and column.order is None:
            levels = self._levels(column, kind)
            are_few = len(levels.categories) + levels.has_rare <= self._fewest_flags
            return levels if are_few else self._with_target_means(column, levels)
        encoding = self._texts(column) if kind == "text" else self._codes(column, kind)
        # The rank is one more output, so it comes only with the other optional outputs.
        if column.order is None or not (self.text is not None or self.missing_indicators):
            return encoding
        places = {level: place for place, level in enumerate(column.order)}
        ranks = tuple(places[columns.as_text(value)] for value in encoding.categories)
        return dataclasses.replace(encoding, ranks=ranks)

    @property
    def _fewest_flags(self) -> int:
        return min(_FEWEST_FLAGS, self.max_categories)

    def _levels(self, column: Column, kind: str) -> Codes:
        roomy = dataclasses.replace(self, max_categories=_MOST_LEVELS + 1)
        return roomy._texts(column) if kind == "text" else roomy._codes(column, kind)

    def _with_target_means(self, column: Column, levels: Codes) -> TargetEncoded:
        places = levels.places(NUMPY, levels.to_input(column)).ravel()
        counts = np.bincount(places[places >= 0], minlength=1)
        is_common = counts >= max(_FLAGGED_SHARE * len(places), _FEWEST_FLAGS)
        num_flags = np.clip(is_common.sum(), self._fewest_flags, self.max_categories)
        flagged = np.argsort(-counts, kind="stable")[: min(num_flags, np.count_nonzero(counts))]
        return TargetEncoded("target", levels, tuple(sorted(flagged.tolist())))

    def _codes(self, column: Column, kind: str) -> Codes:
        numbers = Number("number").to_input(column).ravel()
        plain = bool if kind == "boolean" else lambda v: int(v) if v.is_integer() else v
        codes = collections.Counter(map(plain, numbers[~np.isnan(numbers)].tolist()))
        common = sorted(codes) if kind == "boolean" else self._common(codes, numbers)
        flags = codes.total() < len(numbers), len(common) < len(codes)
        return Codes(kind, tuple(common), *flags, rare_share=_rare_share(codes, common))

    def _texts(self, column: Column) -> Texts:
        cells = columns.as_texts(column).ravel()
        counts = collections.Counter(cells)
        has_missing = counts.pop("", 0) > 0
        is_declared, groups = column.name in self.declared, spelling_groups(counts)
        if len(groups) < len(counts) and not is_declared:
            counts = collections.Counter({g[0]: sum(map(counts.__getitem__, g)) for g in groups})
            usual = {spelling: group[0] for group in groups for spelling in group}
            cells = columns.per_value(lambda cell: usual.get(cell, cell), cells, "")
            for blank in [value for value in counts if not columns.folded(value)]:
                has_missing = counts.pop(blank) > 0
        common = self._common(counts, cells)
        flags, share = (has_missing, len(common) < len(counts)), _rare_share(counts, common)
        return Texts("text", tuple(common), *flags, rare_share=share, is_declared=is_declared)

    def _common(self, counts: collections.Counter[Any], cells: np.ndarray) -> list[Any]:
        """Return, sorted, the categories that are frequent enough not to be pooled as rare."""
        common = sorted(counts)
        if self.min_frequency is not None:
            frequent = self._frequent([cell] for cell in cells.tolist())
            common = [value for value in common if value in frequent]
        if len(common) + (len(common) < len(counts)) > self.max_categories:
            least = 0 if self.target_encoding else _COMMON_SHARE * len(cells)
            common = [value for value in common if counts[value] >= least]
            common = sorted(common, key=lambda value: -counts[value])[: self.max_categories - 1]
        return sorted(common)


def _rare_share(counts: collections.Counter[Any], common: Iterable[Any]) -> float:
    return round(1 - sum(map(counts.__getitem__, common)) / max(counts.total(), 1), 2)


def spelling_groups(counts: collections.Counter[str]) -> list[list[str]]:
    """Group the values that are spellings of one category, the commonest spelling first."""
    groups = collections.defaultdict(list)
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        groups[columns.folded(value)].append(value)
    return list(groups.values())
