# Train an undefended surrogate on your own classes. Vary the architecture from one to the next.
#
#   usmm fit --config recipes/surrogate.yaml --data.root PHOTOS --model.name NAME --trainer.callbacks.dirpath runs/a
#
# Resume with --ckpt_path runs/a/last.ckpt. The sizes suit a CPU; on a GPU add --config recipes/gpu.yaml.
data:
  size: 64
  batch_size: 64
usmm:
  score_module: false
trainer:
  max_epochs: 3
  default_root_dir: runs/surrogates
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {dirpath: runs/surrogate, save_last: true}
