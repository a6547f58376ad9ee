# raystereo train shipped
# Trains the two shipped models, `stereo` and `polarized`, on the simulator alone. It needs 16 GB of disk.
# docs/models.md has its run time and scores, and how its results become the shipped files.
space: {scenes: [10000], injection: [log_ratio], light: [polarized], seed: [0]}
model: {width: 16, rounds: 2, cascade: true}
stage1:
  steps: 7000
  crop: 192x128
  learning_rate: 5e-3
  weight_decay: 0.1
  simulated_scenes: 6000
  simulated_size: 320x192
  test_scenes: 100
stage2:
  steps: 7000
  batch: 8
  replay: 0.2
  matcher_rate: 1
  crop: 192x128
  learning_rate: 5e-3
  weight_decay: 0.1
  validation_scenes: 100
  test_scenes: 200
  validations: 4
# Wider than the default rig, since the model will meet rigs that we do not know.
rig:
  size: 192x128
  field_of_view_deg: [50, 75]
  baseline_m: [0.05, 0.09]
  working_distance_m: [0.28, 3.0]
  lamp_width_m: [0.2, 0.7]
  lamp_strength: [2, 12]
  full_well_e: [1500, 12000]
  gain_mismatch: [-0.33, 0.43]
