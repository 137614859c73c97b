defaults:
  - digits
  - _self_

trainer:
  run_dir: runs/hydra_digits # a sweep adds a folder for each job, such as lr=0.001
  max_epochs: 8

hydra:
  job:
    chdir: true
