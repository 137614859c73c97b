"""`hardy drill`: a short run with faults, compared with one without."""
