"""The default `TableEncoder`, and the encoding of cross-validation folds."""

from typing import Any

from keras_nntrf.backend.warning import warn
from keras_nntrf.data import columns
from keras_nntrf.data.options import FitOptions
from keras_nntrf.data.table import Table
from keras_nntrf.layers.table_encoder import TableEncoder


def checked_encoder(encoder: Any) -> TableEncoder | None:
    if encoder is not None and not isinstance(encoder, TableEncoder):
        raise ValueError(f"`encoder` must be a `TableEncoder` or None. Received: {encoder!r}")
    return encoder


def default_encoder(x: Any, table: Table, min_frequency: int | None = None) -> TableEncoder | None:
    """Make an unfitted `TableEncoder` if `x`, read as `table`, has text or dates to encode."""
    if not table.needs_encoder:
        return None
    text = [columns.TEXT_COLUMN] if columns.is_one_column_of_text(x) else "auto"
    if drop := columns.row_number_columns(list(table.x.values())):
        warn(
            f"Columns {columns.listing(drop)} only number the rows, and are left out. To confirm "
            "that, remove them. To use one as a measurement, add 0.5 to it, also in new rows."
        )
    return TableEncoder(
        drop=drop or None,
        min_frequency=min_frequency,
        text=text,
        missing_indicators=True,
        target_encoding=True,
    )


def encoder_for_folds(given: TableEncoder | None, x: Any, samples: Table) -> TableEncoder | None:
    """Fit a table encoder on all rows, so that bad columns are refused before cross-validation."""
    encoder = default_encoder(x, samples) if given is None else given.unadapted_copy()
    if encoder is not None:
        encoder.fit_rows(samples, FitOptions())
    return encoder


def encode_fold(encoder: TableEncoder | None, train: Table, test: Table) -> tuple[Table, Table]:
    """Encode `train` and `test`, with categories and target means from `train` alone."""
    if encoder is None:
        return train, test
    encoder = encoder.with_categories_of(train.x.values(), train)
    encoder._has_warned_of_dates = True  # in a fold, later dates are no surprise
    return encoder.transform_training_rows(train), encoder.transform_table(test)
