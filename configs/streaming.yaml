model:
  context: 64
  width: 64
  layers: 2
  heads: 4
  dropout: 0.05
lr: 3e-3
warm_up: 20
batch_size: 16 # for each process
num_workers: 2

trainer:
  run_dir: runs/streaming
  max_steps: 500
  gradient_clip_val: 1.0
  validation: # An endless stream has no epochs, and no end to validate up to.
    every_steps: 100
    max_batches: 10
