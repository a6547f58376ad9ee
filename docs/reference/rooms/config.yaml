version: 2
space:
  scenes:
  - 3000
  injection:
  - log_ratio
  light:
  - polarized
  - unpolarized
  path:
  - curriculum
  seed:
  - 11
  - 12
  - 13
  - 14
  - 15
  exclude: []
  include: []
  variants:
    clean:
      rig.glossy_probability: 0
      rig.metal_probability: 0
      rig.mirror_probability: 0
      rig.screen_probability: 0
      rig.daylight_polarization: 0
      rig.dust: 0
    false_cues:
      rig.glossy_probability: 0.9
      rig.metal_probability: 0.4
      rig.mirror_probability: 0.3
      rig.screen_probability: 0.9
      rig.daylight_polarization:
      - 0.4
      - 0.8
      rig.dust: 0
    dirty_glass:
      rig.glossy_probability: 0
      rig.metal_probability: 0
      rig.mirror_probability: 0
      rig.screen_probability: 0
      rig.daylight_polarization: 0
      rig.dust:
      - 0.3
      - 0.7
  grid: {}
stage1:
  steps: 1000
  batch: 4
  learning_rate: 0.006
  weight_decay: 0.15
  crop: 160x96
  validations: 4
  optimizer: muon
  data: simulator
  check_data: true
  checkpoint: stereo
  validation_scenes: 50
  test_scenes: 50
  simulated_scenes: 1000
  simulated_size: 96x64
  seed: 0
stage2:
  steps: 1500
  batch: 8
  learning_rate: 0.006
  weight_decay: 0.15
  crop: 96x64
  validations: 2
  optimizer: muon
  data: simulator
  check_data: true
  checkpoint: null
  validation_scenes: 100
  test_scenes: 500
  replay: 0.125
  matcher_rate: 0.0
  validate_by: all_epe
  scene_pool: 3000
model:
  width: 16
  depth: 1
  rounds: 1
  cascade: false
  refiner_width: null
  factory: null
  factory_args: {}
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
  objects:
  - framed_pane
  - frameless_pane
  - stacked_panes
  - door
  - glass_wall
  - bottle
  - cup
  - sphere
  glossy_probability: 0.4
  metal_probability: 0.1
  mirror_probability: 0.06
  screen_probability: 0.25
  daylight_polarization:
  - 0.0
  - 0.5
  dust:
  - 0.0
  - 0.2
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
  - -0.07
  - 0.07
  blur_px:
  - 0.3
  - 0.6
  defocus_px:
  - 0.0
  - 0.4
  colour_mismatch:
  - -0.03
  - 0.03
  vignetting:
  - 0.0
  - 0.3
  vignetting_mismatch:
  - -0.03
  - 0.03
  row_offset_px:
  - -0.3
  - 0.3
  roll_deg:
  - -0.05
  - 0.05
  light_level:
  - 0.3
  - 1.0
  black_level:
  - 0.0
  - 0.005
  jpeg_probability: 0.0
  border_probability: 0.0
  projector_probability: 0.0
  twin_light_gain: 2.0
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
  node_types: []
  worker_timeout_minutes: 20.0
tracking:
  mlflow:
    tracking_uri: null
    experiment_name: null
    tags: {}
  wandb:
    project: null
    entity: null
    group: null
    tags: []
    mode: null
