# python tune_ablation.py rooms
# Whether the gain survives false cues and dirt: 30 trials, trained like `rigs`. docs/reference.md has its results.
space:
  scenes: [3000]
  injection: [log_ratio]
  light: [polarized, unpolarized]
  seed: [11, 12, 13, 14, 15]
  variants:
    clean:
      rig: {glossy_probability: 0, metal_probability: 0, mirror_probability: 0, screen_probability: 0,
            daylight_polarization: 0, dust: 0}
    false_cues:
      rig: {glossy_probability: 0.9, metal_probability: 0.4, mirror_probability: 0.3, screen_probability: 0.9,
            daylight_polarization: [0.4, 0.8], dust: 0}
    dirty_glass:
      rig: {glossy_probability: 0, metal_probability: 0, mirror_probability: 0, screen_probability: 0,
            daylight_polarization: 0, dust: [0.3, 0.7]}
stage1: {checkpoint: stereo, simulated_scenes: 1000, simulated_size: 96x64}
stage2:
  {steps: 1500, batch: 8, crop: 96x64, matcher_rate: 0, scene_pool: 3000, validation_scenes: 100, test_scenes: 500,
   validations: 2}
rig: {size: 96x64, twin_light_gain: 2}
answer: {metric: all_epe, min_gain: 0.1}
