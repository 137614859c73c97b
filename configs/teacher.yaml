width: 8
lr: 1e-2
batch_size: 32 # for each process
unfreeze_epoch: 1

trainer:
  run_dir: runs/teacher
  max_epochs: 10
  faults:
    replace_dropped: true # The loss has an all-reduce, so every rank must run every step.
