noise: 16
width: 128
lr: 2e-3
batch_size: 32 # for each process

trainer:
  run_dir: runs/gan
  max_epochs: 60
