"""One step as a transaction: micro-batches, reduction, the vote, the update and undo."""
