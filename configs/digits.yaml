width: 16
lr: 5e-3
batch_size: 32 # for each process
num_workers: 0

trainer:
  run_dir: runs/digits
  seed: 0
  max_epochs: 12
  checkpoint:
    monitor: val/acc
    mode: max
