width: 16
lr: 5e-3
batch_size: 32 # for each process

trainer:
  run_dir: runs/lightning_digits
  seed: 0
  max_epochs: 8
  checkpoint:
    monitor: val_acc # the name that the module logs
    mode: max
