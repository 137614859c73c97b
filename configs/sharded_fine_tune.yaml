model: distilbert/distilgpt2 # a name on the Hugging Face Hub, or a folder
context: 128
lr: 1e-4
warm_up: 10
batch_size: 2 # for each process

trainer:
  run_dir: runs/sharded_fine_tune
  strategy: fsdp
  max_steps: 200
  gradient_clip_val: 1.0
  validation:
    every_steps: 50
    max_batches: 8
  checkpoint:
    monitor: val/loss
