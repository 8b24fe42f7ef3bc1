"""Streaming, workers and `dataset.map`, each against its plain counterpart in the same run.

It needs Linux, two cores, 2.2 GB in `--folder`, and `unshare` and `ip` for the workers.
"""

import argparse
import functools
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
from common import add_release_option, doughnut, in_new_process, megabytes, show, timed

import keras_nntrf as nntrf

COLUMNS, MILLION, BATCH = 50, 1_000_000, 50_000
BUDGET = 2**24


def make_rows(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Two classes from a fixed random network, with noise so that no restart ends early."""
    teacher, generator = np.random.default_rng(0), np.random.default_rng([1, seed])
    x = generator.standard_normal((count, COLUMNS), np.float32)
    signal = np.tanh(x @ teacher.normal(0, 0.3, (COLUMNS, 16))) @ teacher.normal(size=16)
    return x, (signal + generator.logistic(size=count) > 0).astype(np.float32)


def fit(*data: object, iterations: int, **keywords: object) -> dict:
    layer = nntrf.NNTrfLayer(10, iterations=iterations, restarts=5, seed=0)
    seconds = timed(lambda: layer.adapt(*data, verbose=0, **keywords))
    return {"seconds": seconds, "loss": layer.training_result.losses.min()}


def fit_deep(*data: object, **keywords: object) -> dict:
    """With the same number of iterations on any number of rows, so that the run stays short."""
    layer = nntrf.DeepMetricLayer(iterations=2000, seed=0)
    seconds = timed(lambda: layer.adapt(*data, verbose=0, **keywords))
    return {"seconds": seconds, "accuracy": layer.held_out_score}


def from_disk(path: Path, kind: str, train: Callable[..., dict]) -> dict:
    if kind == "memmap":
        table = np.memmap(path, np.float32, "r").reshape(-1, COLUMNS + 1)
        data = table[:, :-1], table[:, -1]
    else:
        records = tf.data.FixedLengthRecordDataset(str(path), 4 * (COLUMNS + 1) * BATCH)
        tables = records.map(lambda r: tf.reshape(tf.io.decode_raw(r, "float32"), (BATCH, -1)))
        data = (tables.map(lambda table: (table[:, :-1], table[:, -1])).prefetch(1),)
    return {**train(*data), "peak MB": megabytes("peak")}


def streamed(train: Callable[..., dict], folder: Path) -> None:
    rows = []
    for millions in (1, 10):
        with (path := folder / f"{millions}.bin").open("wb") as file:
            for part in range(millions):
                np.column_stack(make_rows(MILLION, part)).tofile(file)
        for kind in ("tf.data", "memmap"):
            rows.append({"source": kind, "millions": millions})
            rows[-1] |= in_new_process(from_disk, path, kind, train)
    for small, large in zip(rows[:2], rows[2:], strict=True):
        large["time ratio"] = large["seconds"] / small["seconds"]
        large["memory ratio"] = large["peak MB"] / small["peak MB"]
    show(rows)


def million_rows(streamed: bool) -> dict:
    x, y = make_rows(MILLION, 0)
    data = (
        (tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH).cache(),) if streamed else (x, y)
    )
    budget = BUDGET if streamed else None
    fit(*data, iterations=1, memory_budget=budget)  # loads the compiled code, and fills the cache
    return fit(*data, iterations=100, memory_budget=budget)


def cached(folder: Path) -> None:
    ways = {"in memory": (False, None), "streamed": (True, None)}
    if options.release:
        ways["streamed by the release"] = True, options.release
    rows = [
        {"way": name, **in_new_process(million_rows, streamed, release=release)}
        for name, (streamed, release) in ways.items()
    ]
    show(rows)


def mapping(folder: Path) -> None:
    x, y = make_rows(MILLION // 4, 0)
    layer = nntrf.NNTrfLayer(10, seed=0)
    layer.adapt(x[:2000], y[:2000], verbose=0)
    kernel = tf.constant(layer.kernel.numpy())
    batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(1024)
    rows = []
    for name, source in {"slices": batches, "cached batches": batches.cache()}.items():
        pipelines = source.map(lambda x, y: (x @ kernel, y)), source.map(layer)
        times = [[timed(lambda p=p: sum(1 for _ in p)) for p in pipelines] for _ in range(61)][1:]
        bare, ours = np.mean(times, axis=0)
        rows.append({"source": name, "product (s)": bare, "layer (s)": ours, "ratio": ours / bare})
    show(rows)


def start(job: str, core: int | None, *arguments: object, **variables: str) -> subprocess.Popen:
    pinned = [] if core is None else ["taskset", "-c", str(sorted(os.sched_getaffinity(0))[core])]
    command = [*pinned, sys.executable, __file__, "--job", job, *map(str, arguments)]
    environment = {**os.environ, "no_proxy": "127.0.0.1", **variables}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)


def first_result(*processes: subprocess.Popen) -> dict:
    outputs = [process.communicate()[0] for process in processes]
    return json.loads(outputs[0])


def loopback_bytes() -> int:
    return int(Path("/proc/net/dev").read_text().split("lo:")[1].split()[0])


def chunked_job() -> dict:
    """The workers' code in one process, which two logical devices bring about."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        return fit_job()


def fit_job() -> dict:
    x, y = make_rows(2 * MILLION, 0)
    if "TF_CONFIG" not in os.environ:
        return fit(x, y, iterations=50)
    strategy, spans = tf.distribute.MultiWorkerMirroredStrategy(), []
    reduce, mine = strategy.reduce, slice(strategy.cluster_resolver.task_id, None, 2)

    def counted(operation: str, value: object, axis: None) -> tf.Tensor:
        spans.append(8 * len(strategy.experimental_local_results(value)[0]))
        return reduce(operation, value, axis)

    strategy.reduce, before = counted, loopback_bytes()
    with strategy.scope():
        result = fit(x[mine].copy(), y[mine].copy(), iterations=50)
        result["wire bytes per iteration"] = (loopback_bytes() - before) / 50
        span = statistics.mode(spans)  # the others are from reading and sampling the rows
        zeros = tf.zeros(span // 8, "float64")
        vector = strategy.experimental_distribute_values_from_function(lambda _: zeros)
        alone = statistics.median(timed(lambda: reduce("sum", vector, None)) for _ in range(100))
    passes = spans.count(span)
    return result | {"passes": passes, "bytes per pass": span, "reduction (ms)": 1e3 * alone}


def cluster_job() -> dict:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    cluster = {"worker": ["127.0.0.1:20001", "127.0.0.1:20002"]}
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    return first_result(*(start("fit", i, TF_CONFIG=json.dumps(t)) for i, t in enumerate(tasks)))


def one_against_two(baselines: dict[str, Callable[[], dict]], two: Callable[[], dict]) -> None:
    """Against the fastest baseline. Three times in turn, since a virtual machine's speed varies."""
    rows = []
    for _ in range(3):
        alone = {f"one, {name} (s)": one()["seconds"] for name, one in baselines.items()}
        shared = two()
        rows.append({**alone, "speed": min(alone.values()) / shared["seconds"], **shared})
    show(rows)


def shared_fit(folder: Path) -> None:
    # TensorFlow's workers listen on every interface, so they get a network with only loopback.
    command = ["unshare", "-rn", sys.executable, __file__, "--job", "cluster"]
    one_against_two(
        {job: lambda job=job: first_result(start(job, 0)) for job in ("fit", "chunked")},
        lambda: first_result(subprocess.Popen(command, stdout=subprocess.PIPE)),
    )


def search_job(rows: str, folder: str, processes: str) -> dict:
    x, y = doughnut(int(rows))
    tuner = nntrf.NNTrfTuner(nntrf.NNTrfHyperModel.from_paper())
    Path(folder, str(os.getpid())).touch()  # the clock starts once all have imported
    while len(os.listdir(folder)) < int(processes):
        time.sleep(0.01)
    seconds = timed(lambda: tuner.search(x, y, verbose=0))
    return {"seconds": seconds, "best score": tuner.results().knn_score[0]}


def shared_search(folder: Path) -> None:
    def search(rows: int, cores: dict[str, int], **variables: str) -> dict:
        job = rows, tempfile.mkdtemp(dir=folder), len(cores)
        named = ({"KERASTUNER_TUNER_ID": name, **variables} for name in cores)
        pairs = zip(cores.values(), named, strict=True)
        return first_result(*(start("search", core, *job, **given) for core, given in pairs))

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    chief = {"KERASTUNER_ORACLE_IP": "127.0.0.1", "KERASTUNER_ORACLE_PORT": port}
    for rows in (30_000, 100_000):
        print(f"{rows:,} rows", flush=True)
        one_against_two(
            {"search": lambda rows=rows: search(rows, {"tuner0": 0})},
            lambda rows=rows: search(rows, {"chief": 0, "tuner0": 0, "tuner1": 1}, **chief),
        )


PARTS = {
    "disk": functools.partial(
        streamed, functools.partial(fit, iterations=20, memory_budget=BUDGET)
    ),
    "deep": functools.partial(streamed, functools.partial(fit_deep, memory_budget=8 * BUDGET)),
    "cached": cached,
    "fit": shared_fit,
    "search": shared_search,
    "map": mapping,
}
JOBS = {"fit": fit_job, "chunked": chunked_job, "cluster": cluster_job, "search": search_job}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--folder", help="where to put temporary files")
    parser.add_argument("--job", nargs="+", help=argparse.SUPPRESS)
    add_release_option(parser)
    options = parser.parse_args()
    if options.job:
        print(json.dumps(JOBS[options.job[0]](*options.job[1:])))
    for part in [] if options.job else options.parts:
        with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
            print(f"\n{part}", flush=True)
            PARTS[part](Path(temporary))
