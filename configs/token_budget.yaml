model:
  context: 80
  width: 64
  layers: 2
  heads: 4
  dropout: 0.05
lr: 3e-3
tokens: 1000 # in each micro-batch, padding included
train_module: argparse.py
val_module: getopt.py

trainer:
  run_dir: runs/token_budget
  max_epochs: 8
  gradient_clip_val: 1.0
