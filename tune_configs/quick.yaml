# python tune_ablation.py quick
# A small study that trains its own Stage 1. Its one seed gives estimates, and no verdict.
space:
  scenes: [100, 300, 1000]
  injection: [input, refinement, aligned]
  light: [polarized, unpolarized]
  exclude:
    - {injection: [input, refinement], light: unpolarized}
  seed: [0]
stage1: {steps: 1500, simulated_scenes: 2000, validation_scenes: 20, validations: 2}
stage2: {steps: 600, validation_scenes: 40, test_scenes: 150}
