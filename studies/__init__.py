"""Tables, figures, benchmarks and companion experiments. Run them through reproduce.sh."""

import time

STARTED = time.monotonic()  # before torch is imported, since --minutes counts that too
