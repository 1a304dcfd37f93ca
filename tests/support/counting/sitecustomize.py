"""On the `PYTHONPATH` of a run's `env`, this makes its ranks count what they send."""

import os

if "RANK" in os.environ:
    from support.rehearsals import count_calls

    count_calls()
