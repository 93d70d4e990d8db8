# Keep the most robust checkpoint, and stop when robustness no longer improves. It goes after a training recipe:
#
#   usmm fit --config recipes/finetune.yaml --config recipes/select.yaml --data.root PHOTOS
trainer:
  callbacks+:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {dirpath: runs/finetune, filename: best, monitor: val_usmm_robust_acc, mode: max}
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args: {monitor: val_usmm_robust_acc, mode: max, patience: 3}
