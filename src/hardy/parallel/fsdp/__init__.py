"""FSDP2 and HSDP. Only a job that asks for them imports these modules."""
