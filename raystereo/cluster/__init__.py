"""Runs a study on Ray. No other package imports Ray or Optuna.

Ray reads its environment variables at import, and its child processes inherit them, so they are set here, before
any module of this package imports Ray.
"""

import os

from raystereo.cluster.discovery import find_cluster_address

RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the working directory
    "RAY_DEDUP_LOGS": "0",  # Ray would merge the log lines of different trials as duplicates
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # look for new log files twice a second, instead of ten times
    "RAY_AIR_NEW_OUTPUT": "0",  # Tune's new output engine prints to stdout even with verbose=0
    "RAY_worker_niceness": "0",  # at Ray's 15, one other busy process leaves a worker 3% of a core
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "1",  # lists Train runs in the dashboard
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",  # each startup phase of a Train run takes a multiple of this
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process per run, whose warnings no job handles
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Tune's handler would return normally after Ctrl-C
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # Tune's TensorBoard logger counts reports, not training steps
}
HEAD_NODE_RESOURCE = {"node:__internal_head__": 0.001}  # pins a task or actor to the head, which is never preempted

for _name, _value in RAY_ENVIRONMENT.items():
    os.environ.setdefault(_name, _value)
if find_cluster_address() is None:
    # Despite its name, this variable also binds all of Ray's services to loopback on Linux.
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
