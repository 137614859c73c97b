from integrations.warm import warm_jobs  # noqa: F401
