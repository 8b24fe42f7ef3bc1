"""A chief or a worker. Logs each trial that it runs, and what each search gave, in FOLDER."""

import json
import os
import pickle
import signal
import sys
import time
from pathlib import Path

import keras_tuner
import numpy as np
from helpers import X, Y
from searches import space

import keras_nntrf as nntrf
from keras_nntrf.tuning import distributed
from keras_nntrf.tuning.oracle import setting_of

folder, stage, me = Path(sys.argv[1]), sys.argv[2], os.environ["KERASTUNER_TUNER_ID"]
distributed.HEARTBEAT_SECONDS, distributed.SILENCE_SECONDS = 0.2, 5


def search(name, hypermodel, dies_at=None, stalls_at=None, **keywords):
    ran = []

    class Logged(nntrf.NNTrfTuner):
        def run_trial(self, trial):
            # Both take part, which a Bayesian oracle's few open trials do not allow for sure.
            (folder / f"{name}-{stage}-{me}.ready").touch()
            while name != "bayesian" and len(list(folder.glob(f"{name}-{stage}-*.ready"))) < 2:
                time.sleep(0.05)
            if len(ran) == dies_at:
                os.kill(os.getpid(), signal.SIGKILL)
            if len(ran) == stalls_at:
                (folder / "stalled").touch()
                time.sleep(300)
            ran.append([trial.trial_id, setting_of(trial).training_key])
            (folder / f"{name}-{stage}-{me}.json").write_text(json.dumps(ran))
            return super().run_trial(trial)

    tuner = Logged(hypermodel, **keywords)
    if name == "bayesian":  # start together, or one worker could end it before the other arrives
        (folder / f"{me}.arrived").touch()
        while len(list(folder.glob("*.arrived"))) < 3:
            time.sleep(0.05)
    tuner.search(X, Y, verbose=0)
    outcome = tuner.results(), np.asarray(tuner.get_best_layer()(X))
    (folder / f"{name}-{me}.pickle").write_bytes(pickle.dumps(outcome))


if stage == "killed":
    fault = {"dies_at": 2} if me == "tuner0" else {"stalls_at": 1}
    search("grid", space(), directory=folder, **fault)
else:
    search("grid", space(), directory=folder)
    unseeded = space(seed=None, decay=[0.1, "auto"])
    oracle = keras_tuner.oracles.RandomSearchOracle(unseeded.objective, 12, seed=3)
    search("random", unseeded, oracle=oracle)
    oracle = keras_tuner.oracles.BayesianOptimizationOracle(unseeded.objective, 7, 3, seed=3)
    search("bayesian", unseeded, oracle=oracle)
    search("takeover", space(), dies_at=1 if me == "tuner0" else None)
