"""Runs a command, and writes its seconds and peak MiB to a file. Usage: measure_process.py OUTPUT_PATH COMMAND...

On Linux, a child's peak memory includes that of its parent, so the parent must be a minimal process.
"""

import ctypes
import os
import resource
import sys
import time
from contextlib import suppress

_SET_CHILD_SUBREAPER = 36

if __name__ == "__main__":
    output_path, *command = sys.argv[1:]
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Spark's JVM outlives its parent process
    start_time = time.perf_counter()
    _, status = os.waitpid(os.posix_spawnp(command[0], command, os.environ), 0)
    seconds = time.perf_counter() - start_time
    with suppress(ChildProcessError):
        while True:
            os.wait()
    peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    os.write(os.open(output_path, os.O_WRONLY), f"[{seconds}, {peak_mib}]".encode())
    sys.exit(os.waitstatus_to_exitcode(status))
