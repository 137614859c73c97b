width: 128
lr: 1e-2
batch_size: 32 # for each process

trainer:
  run_dir: runs/multi_task
  max_epochs: 15
  find_unused_parameters: true
  checkpoint:
    every_steps: 50 # With ZeRO no rank can save alone, so a crash goes back to one of these.
