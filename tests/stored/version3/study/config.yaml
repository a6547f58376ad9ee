version: 2
space:
  scenes:
  - 3
  injection:
  - aligned
  light:
  - polarized
  path:
  - curriculum
  seed:
  - 0
  exclude: []
  include: []
stage1:
  steps: 30
  batch: 2
  learning_rate: 0.006
  weight_decay: 0.15
  crop: 32x32
  validations: 1
  data: opaque
  check_data: true
  validation_scenes: 4
  test_scenes: 4
  simulated_scenes: 50
  simulated_size: 96x64
  seed: 0
stage2:
  steps: 20
  batch: 2
  learning_rate: 0.006
  weight_decay: 0.15
  crop: 32x32
  validations: 2
  data: scenes
  check_data: true
  validation_scenes: 4
  test_scenes: 8
  replay: 0.125
  matcher_rate: 0.25
  validate_by: all_epe
model:
  width: 8
  depth: 1
  rounds: 1
  factory: null
rig:
  kind: asymmetric
  size: 96x64
  colour: true
  field_of_view_deg:
  - 55.0
  - 65.0
  baseline_m:
  - 0.065
  working_distance_m:
  - 0.35
  - 1.0
  tilt_deg:
  - 0.0
  - 60.0
  lamp_width_m:
  - 0.2
  - 0.6
  lamp_offset_m:
  - 0.0
  - 0.2
  lamp_strength:
  - 4.0
  - 12.0
  polarization: true
  extinction_ratio:
  - 100.0
  - 1000.0
  analyzer_error_deg:
  - -1.5
  - 1.5
  exposure:
  - 0.3
  - 0.7
  full_well_e:
  - 5000.0
  - 12000.0
  read_noise_e:
  - 2.0
  - 6.0
  bit_depth: 12
  gain_mismatch:
  - -0.03
  - 0.03
  blur_px:
  - 0.3
  - 0.6
  twin_light_gain: 1.0
answer:
  min_gain: 0.1
  cost_per_scene: null
  target_epe: null
  metric: all_epe
search:
  trials: null
  minutes: null
  objectives:
  - error
  settings: {}
resources:
  workers: 1
  cpus_per_worker: 1
  gpus_per_worker: null
  concurrent_trials: null
  compile: false
  checkpoint_seconds: 20.0
