first_rates: [1e-4, 1e-3, 1e-2, 1e-1] # one for each trial
rounds: 3
epochs_per_round: 2

width: 16
batch_size: 32 # for each process
num_workers: 0

trainer:
  run_dir: runs/population
  seed: 0
