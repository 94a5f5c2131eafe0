import subprocess
import sys

SCRIPT = """
import gc, weakref
from mlflow_conformal.cli.garbage import spare_libraries

class Chunk:
    pass

spare_libraries()
import decimal
gc.collect()
assert not any(each is vars(decimal) for each in gc.get_objects()), "a library is still searched"

chunk = Chunk()
chunk.cycle, alive = chunk, weakref.ref(chunk)
del chunk
more = [[] for _ in range(100_000)]
assert alive() is None, "a cycle was never freed"
"""


def test_libraries_are_not_searched_and_later_cycles_are_freed():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
