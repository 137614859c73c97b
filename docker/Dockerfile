# Build from the repository's root: docker build -f docker/Dockerfile -t hardy .
# BASE is any Debian or Ubuntu image with Python 3.11 or newer, or with Python 3.10 and torch.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

# Versions follow the base image, so they cannot be pinned here.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates tini \
    && { python3 -c 'import ensurepip' || apt-get install -y --no-install-recommends python3-venv; } \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv --system-site-packages /opt/hardy
ENV PATH=/opt/hardy/bin:$PATH PYTHONUNBUFFERED=1

# pip reads these two. They choose the build of torch, such as the much smaller one for CPUs.
ARG PIP_EXTRA_INDEX_URL
ARG PIP_FIND_LINKS
ARG EXTRAS=examples
WORKDIR /opt/hardy/source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
# A base that brings its own torch keeps it.
RUN if pip show --quiet torch; then : >constraints.txt; fi \
    && pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

ARG USER_ID=1000
RUN useradd --create-home --no-log-init --non-unique --uid "${USER_ID}" hardy \
    && install -d -o "${USER_ID}" /workspace /workspace/runs
WORKDIR /workspace
COPY examples examples
COPY configs configs
USER ${USER_ID}

# tini passes signals on and reaps orphans. TERM makes the ranks save and exit 75.
ENTRYPOINT ["tini", "--"]
CMD ["hardy", "run", "examples/digits.py"]
