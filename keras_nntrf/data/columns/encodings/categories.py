"""The encodings of categories, and of the words in a text."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats

from keras_nntrf import backend
from keras_nntrf.backend import Ops, Tensor, text
from keras_nntrf.backend.warning import warn
from keras_nntrf.data import columns
from keras_nntrf.data.columns import Column, OutputKind, listing, refuse_huge
from keras_nntrf.data.columns.encodings.base import MISSING_OUTPUT, Encoding, describing
from keras_nntrf.data.columns.encodings.numbers import read_numbers

_FEWEST_ROWS_OF_WORD, _SHARE_OF_WORD = (2, 5), 0.005
_MOSTLY_UNSEEN, _MIN_JUDGED_ROWS, _BY_CHANCE = 0.9, 10, 1e-6


@dataclasses.dataclass(frozen=True)
class Codes(Encoding):
    """A one-hot encoding of numeric categories, with flags for any missing and rare values."""

    categories: tuple[Any, ...]
    has_missing: bool
    has_rare: bool = False  # if so, unseen values count as rare
    ranks: tuple[int, ...] | None = None  # if ordered, each category's rank, as a last output
    rare_share: float = describing(1.0)  # of the values in `adapt`

    def _suffixes(self) -> list[tuple[str, OutputKind]]:
        found = [(f"={category}", OutputKind.CATEGORY) for category in self.categories]
        found += [MISSING_OUTPUT] * self.has_missing
        found += [("=<rare>", OutputKind.CATEGORY)] * self.has_rare
        return found + [(":rank", OutputKind.RANK)] * bool(self.ranks)

    def to_input(self, column: Column) -> np.ndarray:
        numbers = read_numbers(column)
        refuse_huge(numbers[..., None], [column.name])
        present = numbers[~np.isnan(numbers)]
        is_known = np.isin(present.astype(np.float32), np.array(self.categories, np.float32))
        self._warn_if_mostly_unseen(column.name, present, is_known)
        return numbers

    def _warn_if_mostly_unseen(self, name: str, present: np.ndarray, is_known: np.ndarray) -> None:
        count, unseen, usual = len(present), np.sum(~is_known), self.rare_share * self.has_rare
        is_odd = count >= _MIN_JUDGED_ROWS and unseen >= _MOSTLY_UNSEEN * count > usual * count
        if (
            is_odd
            and self.categories
            and scipy.stats.binom.sf(unseen - 1, count, usual) < _BY_CHANCE
        ):
            warn(
                f"Nearly all values of column {name!r} are unseen, such as "
                f"{listing(pd.unique(present[~is_known]), 3)}, so it has no effect. In `adapt` it "
                f"held {listing(self.categories, 3)}."
            )

    def places(self, ops: Ops, values: Tensor) -> Tensor:
        """Return each value's category index from 1, with 0 if missing and -1 if unknown."""
        codes, values = np.array(self.categories, np.float32), ops.cast(values, "float32")
        if not len(codes):
            return ops.cast(ops.isnan(values), "int32") - 1
        # A binary search, written out, since ONNX and LiteRT have none.
        num_steps = len(codes).bit_length()
        ordered = ops.convert_to_tensor(np.pad(codes, (1, 2**num_steps - len(codes)), "edge"))
        found = 0  # the last code that is not above the value
        for step in (2**power for power in reversed(range(num_steps))):
            found += step * ops.cast(ops.take(ordered, found + step) <= values, "int32")
        is_known = ops.equal(ops.take(ordered, found), values)
        is_known, is_missing = (ops.cast(flag, "int32") for flag in (is_known, ops.isnan(values)))
        return is_known * (ops.minimum(found, len(codes)) + 1) + is_missing - 1

    def _matches(self, ops: Ops, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return one-hot flags, `(rows, categories)`, and missing-value flags, `(rows, 1)`."""
        codes = np.array(self.categories, np.float32)
        return ops.equal(ops.cast(values, "float32"), codes), ops.isnan(values)

    def encode(self, ops: Ops, values: Tensor, dtype: str) -> Tensor:
        hits, missing = (ops.cast(part, dtype) for part in self._matches(ops, values))
        outputs = [hits, missing] if self.has_missing else [hits]
        if self.has_rare:
            outputs.append(1 - missing - ops.sum(hits, axis=-1, keepdims=True))
        if self.ranks:
            ranks = ops.convert_to_tensor(np.array(self.ranks, dtype))
            rank = ops.sum(hits * ranks, axis=-1, keepdims=True)
            is_known = ops.sum(hits, axis=-1, keepdims=True) > 0
            outputs.append(ops.where(is_known, rank, ops.cast(math.nan, dtype)))
        return ops.concatenate(outputs, -1)


@dataclasses.dataclass(frozen=True)
class Texts(Codes):
    """A one-hot encoding of text categories, in which "" is a missing value."""

    is_declared: bool = describing(False)

    @functools.cached_property
    def _by_folded(self) -> dict[str, str] | None:
        """A map from case- and Unicode-normalised text to category. None if matching is exact."""
        found = {columns.folded(value): value for value in ("", *self.categories)}
        return None if self.is_declared or len(found) <= len(self.categories) else found

    @property
    def options(self) -> list[str]:
        return ["", *self.categories]

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {value: place for place, value in enumerate(self.options)}

    def folded_options(self) -> list[tuple[str, ...]]:
        """List the lower-cased categories in each Unicode form, as a graph cannot normalise.

        Empty if spellings must match exactly.
        """
        forms = zip(*map(columns.spellings, self.options), strict=True)
        return [] if self._by_folded is None else list(dict.fromkeys(forms))

    def input_dtype(self, floats: str) -> str:
        return "string"

    def to_input(self, column: Column) -> np.ndarray:
        values, known = columns.as_texts(column), self._places
        if (by_folded := self._by_folded) is not None:
            values = columns.per_value(lambda v: by_folded.get(columns.folded(v), v), values, "")
        present = values[values != ""]
        is_known = columns.per_value(known.__contains__, present, False).astype(bool)
        has_unseen_numbers = column.kind in ("number", "boolean") and not is_known.all()
        if has_unseen_numbers and not all(re.fullmatch(r"0|[1-9]\d*", c) for c in self.categories):
            warn(
                f"Column {column.name!r} held text in `adapt`, but now holds numbers, of which "
                f"{listing(sorted(set(present[~is_known])))} count as unseen. Read it with "
                "`dtype=str`."
            )
        else:
            self._warn_if_mostly_unseen(column.name, present, is_known)
        return values

    def places(self, ops: Ops, values: Tensor) -> Tensor:
        if isinstance(values, np.ndarray):  # from `to_input`, which has unified the spellings
            return columns.per_value(lambda v: self._places.get(v, -1), values, 0).astype(np.int32)
        if values.dtype == "int64":  # ONNX has looked them up
            return ops.cast(values, "int32")
        if not (forms := self.folded_options()):
            return text.lookup(values, self._places)
        spellings = {value: place for form in forms for place, value in enumerate(form)}
        return text.lookup(text.stripped_and_lowered(values), spellings)

    def _matches(self, ops: Ops, values: Tensor) -> tuple[Tensor, Tensor]:
        hits = ops.equal(self.places(ops, values), np.arange(len(self.options), dtype=np.int32))
        return hits[..., 1:], hits[..., :1]


@dataclasses.dataclass(frozen=True)
class TargetEncoded(Encoding):
    """Target encoding: flags for the commonest categories, then a count and target means.

    The counts and means come from a weight of the layer, whose rows `level_of` indexes.
    """

    levels: Codes
    flagged: tuple[int, ...]  # the levels that get a flag
    num_means: int = 0  # until the targets are known

    @property
    def shape_of_weight(self) -> tuple[int, int]:
        return len(self.levels.categories) + 2, 1 + self.num_means

    def _suffixes(self) -> list[tuple[str, OutputKind]]:
        flags = [MISSING_OUTPUT, *self.levels._suffixes()]
        numbers = [f"_{place}" for place in range(self.num_means)] if self.num_means != 1 else [""]
        means = [(f":mean{number}", OutputKind.TARGET_MEAN) for number in numbers]
        return [*(flags[level] for level in self.flagged), (":count", OutputKind.COUNT), *means]

    def input_dtype(self, floats: str) -> str:
        return self.levels.input_dtype(floats)

    def to_input(self, column: Column) -> np.ndarray:
        return self.levels.to_input(column)

    def level_of(self, ops: Ops, values: Tensor) -> Tensor:
        """Index each category in the target-mean table: 0 if missing, last if rare or unseen."""
        places = self.levels.places(ops, values)
        return ops.where(places < 0, places + self.shape_of_weight[0], places)

    def encode_with(self, ops: Ops, values: Tensor, weight: Tensor) -> Tensor:
        levels = self.level_of(ops, values)
        flags = ops.equal(levels, np.array(self.flagged, np.int32))
        own = ops.take(weight, levels[..., 0], axis=0)
        return ops.concatenate([ops.cast(flags, backend.dtype_of(weight)), own], -1)


@dataclasses.dataclass(frozen=True)
class Words(Encoding):
    """A bag of words: one output per common word, which is 1 where the text has the word."""

    vocabulary: tuple[str, ...]
    has_ngrams: bool = False  # character n-grams, for scripts without spaces

    @classmethod
    def of(cls, texts: Sequence[set[str]], most: int, has_ngrams: bool) -> "Words":
        """Build a vocabulary of at most `most` common words from each row's set of words."""
        counts = collections.Counter(word for found in texts for word in found)
        fewest = np.clip(_SHARE_OF_WORD * len(texts), *_FEWEST_ROWS_OF_WORD)
        common = [word for word in sorted(counts) if counts[word] >= fewest]
        kept = sorted(common, key=lambda word: -counts[word])[:most]
        return cls("words", tuple(sorted(kept)), has_ngrams)

    def _suffixes(self) -> list[tuple[str, OutputKind]]:
        return [(f":{word}", OutputKind.WORD) for word in self.vocabulary]

    def input_dtype(self, floats: str) -> str:
        return "string"

    def to_input(self, column: Column) -> np.ndarray:
        return columns.as_texts(column)
