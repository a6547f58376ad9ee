# python tune_ablation.py rigs
# Which rig to buy: 40 trials with the shipped Stage 1, frozen. docs/reference.md has its results.
space:
  scenes: [3000]
  injection: [log_ratio]
  light: [polarized, unpolarized]
  seed: [11, 12, 13, 14, 15]
  variants:
    default: {}
    small_lamp: {rig.lamp_width_m: 0.1}
    no_lamp: {rig.lamp_strength: 0}
    dual: {rig.kind: dual}
stage1: {checkpoint: stereo, simulated_scenes: 1000, simulated_size: 96x64}
stage2:
  {steps: 1500, batch: 8, crop: 96x64, matcher_rate: 0, scene_pool: 3000, validation_scenes: 100, test_scenes: 500,
   validations: 2}
rig: {size: 96x64, twin_light_gain: 2}
answer: {metric: all_epe, min_gain: 0.1}
