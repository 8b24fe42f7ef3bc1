"""How the cost of `auto_pipeline` grows with the rows, and what `quick=True` saves on many."""

from pathlib import Path

import large_sets
import numpy as np
from common import doughnut, in_new_process, megabytes, run_parts, show, timed

import keras_nntrf as nntrf


def rules(data: Path) -> None:
    """A quick fit on 75,000 rows of exact rules, beside the LightGBM of `many_rows.py`."""
    from many_rows import boosting

    split = large_sets.split_of("rules", data, large_sets.FASHION)
    nntrf.auto_pipeline(*doughnut(300), quick=True, verbose=0)  # so that no time includes compiling

    def quick(split: large_sets.Split) -> np.ndarray:
        model = nntrf.auto_pipeline(split.train, split.y_train, quick=True, seed=0, verbose=0)
        return model.predict(split.test)

    for method in (quick, boosting):
        found = []
        seconds = timed(lambda: found.append(method(split)))  # noqa: B023
        show([{"method": method.__name__, "seconds": seconds, "score": split.score(found[0])}])


def one_fit(num_rows: int) -> dict:
    x, y = doughnut(num_rows)
    before = megabytes("now")
    seconds = timed(lambda: nntrf.auto_pipeline(x, y, size=2, seed=0, verbose=0))
    return {"rows": num_rows, "seconds": seconds, "added MB": megabytes("peak") - before}


def growth(data: Path) -> None:
    """In two outputs, which cost the most."""
    show([in_new_process(one_fit, num_rows) for num_rows in (2000, 20_000, 200_000)])


if __name__ == "__main__":
    run_parts(__doc__, [rules, growth])
