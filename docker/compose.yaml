# One run on two nodes that share a volume: docker compose -f docker/compose.yaml up --build
name: hardy

x-node: &node
  build:
    context: ..
    dockerfile: docker/Dockerfile
  command:
    - hardy
    - run
    - --nnodes=2
    - --rdzv-backend=c10d
    - --rdzv-endpoint=node1:29400
    - examples/digits.py
    - trainer.run_dir=runs/digits
  volumes:
    - runs:/workspace/runs
  # Brings back a node that was killed. Compose cannot tell exit 1 from 75, hence the limit.
  restart: on-failure:5
  # Time for the last save. The default is 10 s.
  stop_grace_period: 5m
  # Loader workers pass batches through /dev/shm. The default is 64 MB.
  shm_size: 2gb

services:
  node1:
    <<: *node
    hostname: node1
  node2:
    <<: *node
    hostname: node2

volumes:
  runs:
