model: distilbert/distilgpt2 # a name on the Hugging Face Hub, or a folder
context: 128
lr: 1e-4
warm_up: 10
batch_size: 4 # for each process

trainer:
  run_dir: runs/fine_tune
  max_steps: 200
  compile: true
  gradient_clip_val: 1.0
  validation:
    every_steps: 50
    max_batches: 8
  checkpoint:
    monitor: val/loss
