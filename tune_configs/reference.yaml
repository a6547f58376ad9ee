# python tune_ablation.py reference
# The main study of docs/reference.md: scene counts, training paths and injection modes, with the matcher trained.
# It has 51 trials, and resumes. 'space.include=[]' runs only the 24 on scene counts.
space:
  scenes: [300, 1000, 3000, 6000]
  injection: [log_ratio]
  light: [polarized, unpolarized]
  seed: [11, 12, 13]
  include:
    - {scenes: 3000, path: [adapted, scratch]}
    - {scenes: 3000, light: polarized, injection: [implicit, input, refinement, aligned, volume]}
stage1: {steps: 4000, batch: 8, crop: 96x64, simulated_scenes: 10000, simulated_size: 96x64, test_scenes: 200}
stage2: {steps: 2000, batch: 8, crop: 96x64, validation_scenes: 200, test_scenes: 1000, validations: 4}
rig: {size: 96x64, twin_light_gain: 2}
answer: {metric: all_epe, min_gain: 0.1}
