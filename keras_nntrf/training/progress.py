"""Starting runs on any rows, and taking them to their end in steps that can be saved."""

from collections.abc import Iterator, Sequence

from keras_nntrf.data.stream import Stream
from keras_nntrf.training.backup import Backup
from keras_nntrf.training.blocks import to_blocks
from keras_nntrf.training.problem import Problem
from keras_nntrf.training.resident import ResidentRuns
from keras_nntrf.training.runs import Run, Runs
from keras_nntrf.training.streamed import StreamedRuns


def start_runs(problem: Problem, runs: Sequence[Run]) -> Runs:
    if isinstance(problem.rows, Stream):
        return StreamedRuns(problem, problem.rows, runs)
    return ResidentRuns(problem, to_blocks(problem, problem.rows), runs)


def strides(runs: Runs, iterations: int, backup: Backup, in_step: bool = False) -> Iterator[None]:
    """Yield after each advance, and save once the caller is done with it.

    With `in_step`, all runs take one iteration at a time.
    """
    while runs.iteration < iterations and not runs.finished:
        until = min(iterations, runs.iteration + (1 if in_step else runs.stride))
        runs.advance(until, ahead=until if in_step else iterations)
        yield
        backup.save(runs)
