"""What a search's chief and workers tell each other, through KerasTuner's own remote calls."""

import json
import os
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus

HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 30.0  # after which a worker's trials go to the others
PATIENCE_SECONDS = 120.0  # after which one side gives up on the other
FIRST_WORKER_SECONDS = 600.0


def role() -> str | None:
    """This process's part in a distributed search, by KerasTuner's environment variables."""
    if "KERASTUNER_ORACLE_IP" not in os.environ:
        return None
    return "chief" if "chief" in os.environ["KERASTUNER_TUNER_ID"] else "worker"


def wrap(content: dict[str, Any], status: str = TrialStatus.IDLE) -> Trial:
    # As JSON in a value, since the calls drop a trial's error and round its score to float32.
    carrier = keras_tuner.HyperParameters()
    carrier.values["message"] = json.dumps(content)
    return Trial(carrier, "message", status)


def unwrap(trial: Trial) -> dict[str, Any]:
    return dict(json.loads(trial.hyperparameters.values["message"]))
