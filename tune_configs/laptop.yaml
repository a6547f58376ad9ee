# make run, or: python tune_ablation.py laptop
# A study for a laptop. It starts from the shipped Stage 1 and freezes it, so its trials share the matcher's outputs.
space:
  scenes: [1000, 3000, 6000]
  injection: [log_ratio, aligned]
  light: [polarized, unpolarized]
  exclude:
    - {injection: aligned, scenes: [1000, 6000]}
    - {injection: aligned, light: unpolarized}
  seed: [0, 1, 2]
stage1: {checkpoint: stereo, simulated_scenes: 300, simulated_size: 96x64}
stage2:
  {steps: 450, batch: 16, crop: 96x64, matcher_rate: 0, scene_pool: 6000, validation_scenes: 100, test_scenes: 500,
   validations: 2}
rig: {size: 96x64}
