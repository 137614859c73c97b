"""How a step is spread over the ranks: one process, DDP or FSDP."""
