"""Trains the tiny run, and is killed by SIGKILL: `python killed_run.py DATA write|step N`."""

import os
import signal
import sys
from itertools import count

from helpers import train_tiny

from snapens.training import callbacks, checkpoints
from snapens.training.callbacks import SnapshotSaver

dataset, kind, moment = sys.argv[1:]
calls = count(1)
checkpoints.CHECKPOINT_INTERVAL_SECONDS = callbacks.HISTORY_INTERVAL_SECONDS = 0


def kill_on_call(function, before_kill=lambda *_: None):
    def call_function(*arguments, **options):
        if next(calls) == int(moment):
            before_kill(*arguments)
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **options)

    return call_function


if kind == "write":  # with half of the file on disk
    os.fsync = kill_on_call(os.fsync, lambda file: os.ftruncate(file, os.fstat(file).st_size // 2))
else:
    SnapshotSaver.on_train_batch_begin = kill_on_call(SnapshotSaver.on_train_batch_begin)
train_tiny("runs", dataset=dataset)
