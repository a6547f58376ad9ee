# python tune_ablation.py smoke
# Runs every part once, in about a minute on two cores. Its models learn next to nothing.
space:
  scenes: [3, 6]
  injection: [aligned]
  light: [polarized, unpolarized]
  seed: [0]
stage1: {steps: 30, batch: 2, crop: 96x64, validations: 1, simulated_scenes: 50, simulated_size: 96x64,
         validation_scenes: 4, test_scenes: 4}
stage2: {steps: 20, batch: 2, crop: 96x64, validations: 2, validation_scenes: 4, test_scenes: 8}
model: {width: 8}
rig: {size: 96x64}
