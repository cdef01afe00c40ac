"""Runs scripts as `python SCRIPT` would, each in a fork of this process, which has imported rank0util.

A line of input is [folder, script, environment, stdout, stderr, deadline] in JSON. It answers the exit code.
"""

import gc
import json
import os
import runpy
import signal
import sys

import numpy.random  # noqa: F401 (every miss imports it)

import rank0util  # noqa: F401

gc.freeze()
while (line := sys.stdin.readline()) and (pid := os.fork()):
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
if not line:
    sys.exit()

folder, script, environment, *outputs, deadline = json.loads(line)
signal.alarm(deadline)
for descriptor, file in enumerate(outputs, 1):
    os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), descriptor)
os.chdir(folder)
os.environ.clear()
os.environ.update(environment)
sys.argv, sys.path[0] = [script], folder
runpy.run_path(os.path.abspath(script), run_name="__main__")
