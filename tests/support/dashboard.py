"""Runs studies on one Ray instance, and records what its dashboard then lists.

python -m tests.support.dashboard OUTPUT.json '{"STUDY": ["KEY=VALUE", ...], ...}'
"""

import json
import os
import sys
import threading
from pathlib import Path

import raystereo.cluster  # sets Ray's environment

# isort: split
import ray
from ray import tune
from ray.train.v2._internal.state.state_actor import get_state_actor
from ray.util.state import list_tasks

from raystereo.cluster.session import connect_to_ray
from tests.support.studies import wait_until

API_KEY = "key-that-no-study-may-store"


class RecordingCallback(tune.Callback):
    def __init__(self):
        self.api_key, self.lock = API_KEY, threading.Lock()  # a lock cannot be pickled
        self.trials = []

    def on_trial_complete(self, iteration, trials, trial, **info):
        self.trials.append(
            {"name": str(trial), "config": trial.config, "checkpoint": trial.checkpoint and trial.checkpoint.path}
        )


def run_study(study, overrides):
    callback = RecordingCallback()
    raystereo.ablate("smoke", overrides, study, callbacks=[callback])
    # Task events arrive asynchronously, so wait for that of a later task.
    marker = ray.remote(lambda: None).options(name=study, num_cpus=0).remote()
    ray.get(marker)
    wait_until(lambda: list_tasks(filters=[("name", "=", study), ("state", "=", "FINISHED")]))
    failed_tasks = list_tasks(filters=[("state", "=", "FAILED")], limit=1000, detail=True)
    state_actor = get_state_actor()
    runs, attempts = ray.get([state_actor.get_train_runs.remote(), state_actor.get_train_run_attempts.remote()])
    return {
        "trials": callback.trials,
        "failed_tasks": [f"{task.name}: {task.error_message}" for task in failed_tasks],
        "train_runs": [[run.status.value, len(attempts[run.id])] for run in runs.values()],
    }


if __name__ == "__main__":
    with connect_to_ray() as dashboard_address:
        # Ray's state API prefers RAY_ADDRESS to its `address` argument, and this variable to both.
        os.environ["RAY_API_SERVER_ADDRESS"] = f"http://{dashboard_address}"
        records = [run_study(study, overrides) for study, overrides in json.loads(sys.argv[2]).items()]
    Path(sys.argv[1]).write_text(json.dumps(records))
