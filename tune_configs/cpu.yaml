# python tune_ablation.py cpu
# The full study on small images: 33 trials of 60,000 pairs.
# One of `aligned` takes 11 minutes on one idle core, with resources.compile=true.
# It resumes, so it can run in parts, as in: 'space.injection=[aligned]'
space:
  scenes: [1000, 3000, 6000]
  injection: [aligned, implicit, input, refinement, volume, log_ratio]
  light: [polarized, unpolarized]
  exclude:
    - {injection: [implicit, input, refinement, volume, log_ratio], scenes: [1000, 6000]}
    - {injection: [implicit, input, refinement, volume, log_ratio], light: unpolarized}
  seed: [0, 1, 2]
stage1: {steps: 2500, batch: 16, crop: 96x64, simulated_scenes: 10000, simulated_size: 96x64, test_scenes: 200}
stage2: {steps: 3750, batch: 16, crop: 96x64, validation_scenes: 200, test_scenes: 1000, validations: 6}
rig: {size: 96x64}
