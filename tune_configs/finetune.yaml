# raystereo train finetune stage2.data=DIRECTORY
# Fine-tunes the shipped `polarized` model on a dataset, and reports its scores before and after.
# docs/finetuning.md has its results.
space: {scenes: [700], light: [polarized], seed: [0]}
stage1: {simulated_scenes: 100, simulated_size: 192x128}
stage2:
  {checkpoint: polarized, steps: 200, crop: 192x128, learning_rate: 5e-4, weight_decay: 0.0, validation_scenes: 20,
   test_scenes: 100}
rig: {size: 192x128}
