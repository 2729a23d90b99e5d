"""Looking at a thread's frames never hangs the process."""

import subprocess
import sys

PROGRAM = """
import gc, threading
from postbus._engine.retrace.whereabouts import frame_of

threads = [threading.Thread(target=threading.Event().wait, daemon=True) for _ in range(20)]
for thread in threads:
    thread.start()
gc.collect()
garbage = [threading.local()]  # whose finalizer takes the interpreter's lock on its list of threads
garbage.append(garbage)
del garbage
gc.set_threshold(gc.get_count()[0] + 10)
assert frame_of(threads[0].ident) and gc.isenabled()
"""


def test_a_collection_that_is_due_does_not_deadlock_the_look():
    assert subprocess.run([sys.executable, "-c", PROGRAM], timeout=30).returncode == 0
