"""One training step as a transaction: micro-batches, the vote, the update, retries and skips."""
