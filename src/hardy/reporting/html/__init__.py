"""The HTML report: what the record says about a run, and how that is drawn."""
