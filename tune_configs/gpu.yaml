# python tune_ablation.py gpu
# The full study for GPUs: 108 trials of 320,000 pairs, and an estimated 45 GB of scenes. Not yet run.
space:
  scenes: [1000, 3000, 6000]
  injection: [implicit, input, refinement, aligned, volume, log_ratio]
  light: [polarized, unpolarized]
  seed: [0, 1, 2]
model: {width: 32, depth: 2, rounds: 3}
rig: {size: 256x160}
stage1:
  {steps: 40000, batch: 16, crop: 320x192, learning_rate: 3e-3, weight_decay: 0.05, validations: 10,
   simulated_scenes: 15000, simulated_size: 320x192, test_scenes: 200}
stage2:
  {steps: 20000, batch: 16, crop: 256x160, learning_rate: 3e-3, weight_decay: 0.05, validations: 10,
   validation_scenes: 200, test_scenes: 1000}
resources: {cpus_per_worker: 4}
