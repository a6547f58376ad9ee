version: 2
space:
  scenes:
  - 1000
  - 3000
  - 6000
  injection:
  - aligned
  - implicit
  - input
  - refinement
  - volume
  light:
  - polarized
  - unpolarized
  path:
  - curriculum
  seed:
  - 0
  - 1
  - 2
  exclude:
  - injection:
    - implicit
    - input
    - refinement
    - volume
    scenes:
    - 1000
    - 6000
  - injection:
    - implicit
    - input
    - refinement
    - volume
    light: unpolarized
  include:
  - injection: aligned
    scenes: 300
  - injection: aligned
    scenes: 3000
    path:
    - adapted
    - scratch
stage1:
  steps: 2500
  batch: 16
  learning_rate: 0.006
  weight_decay: 0.15
  crop: 96x64
  validations: 4
  data: simulator
  check_data: true
  validation_scenes: 50
  test_scenes: 200
  simulated_scenes: 10000
  simulated_size: 96x64
  seed: 0
stage2:
  steps: 3750
  batch: 16
  learning_rate: 0.006
  weight_decay: 0.15
  crop: 96x64
  validations: 6
  data: simulator
  check_data: true
  validation_scenes: 200
  test_scenes: 1000
  replay: 0.125
  matcher_rate: 0.25
  validate_by: all_epe
model:
  width: 16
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
  compile: true
  checkpoint_seconds: 20.0
