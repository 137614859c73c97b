model:
  context: 64
  width: 96
  layers: 3
  heads: 4
  dropout: 0.05
lr: 3e-3
warm_up: 50
batch_size: 16 # for each process

trainer:
  run_dir: runs/char_gpt
  max_steps: 1e3
  global_batch_size: 32
  gradient_clip_val: 1.0
  time_limit: 12:00:00
  validation:
    every_steps: 250
    max_batches: 20
  checkpoint:
    monitor: val/loss
