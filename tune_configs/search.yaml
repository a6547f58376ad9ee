# python tune_ablation.py search
# Optuna chooses the scene count, the mode and two training settings; ASHA stops poor trials early. It writes
# best.yaml, a grid that confirms the best. With --out studies/quick it reuses that study's Stage 1 and scenes.
space:
  scenes: [100, 300, 1000]
  injection: [implicit, input, refinement, aligned, volume]
  light: [polarized]
  seed: [0]
search:
  trials: 24
  settings:
    learning_rate: {low: 0.001, high: 0.02, log: true}
    matcher_rate: [0.1, 0.25, 1.0]
stage1: {steps: 1500, simulated_scenes: 2000, validation_scenes: 20, validations: 2}
stage2: {steps: 600, validation_scenes: 40, test_scenes: 150}
