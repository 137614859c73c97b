"""A script that ignores its deadline and every warning, and finishes once it has been requeued."""

import signal
import time

from hardy.cluster import current_job

if current_job().requeued:
    print("finished after a requeue")
else:
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    time.sleep(600)
