"""Filling in the keys that events of earlier releases lack.

Those releases put some facts only in a message. Its wording there is fixed for good, so it is safe to match.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from hardy.rundir.journal import Row

_SHARDED_NOTICE = re.compile(r"The (.+) loader differs between ranks")


def upgrade_events(rows: list[Row]) -> Iterator[Row]:
    sharded = defaultdict(list)
    for row in rows:
        if row["kind"] == "notice" and (match := _SHARDED_NOTICE.match(row.get("message", ""))):
            sharded[row["attempt"]].append(match[1])
    for row in rows:
        if row["kind"] == "start":
            yield {"sharded_loaders": sharded[row["attempt"]]} | row
        elif row["kind"] == "sample_dropped" and row.get("summary", "").startswith("Could not be batched"):
            yield {"error_kind": "unbatchable"} | row
        else:
            yield row
