# On top of digits.yaml.
num_workers: 1

trainer:
  run_dir: runs/damaged_digits
  max_epochs: 4
