# Fine-tune a pretrained timm model on your own class directories, against transferred examples.
#
#   usmm fit --config recipes/finetune.yaml --data.root PHOTOS
#
# The head is sized for your classes. Resume with --ckpt_path runs/finetune/last.ckpt.
# The sizes suit a CPU; on a GPU add --config recipes/gpu.yaml.
model:
  name: resnet18.tv_in1k
  lr: 3e-4
data:
  size: 64
  batch_size: 64
usmm:
  eps: 8/255
  train_fraction: 0.5
  warmup_epochs: 1
  # The module itself, so the figure is white-box. For transfer, use auto or trained models of your own.
  surrogates: live
  attack: [{class_path: usmm_lightning.USMM, init_args: {eps: 8/255, copies: 1}}, mifgsm]
  max_images: 200
trainer:
  max_epochs: 3
  default_root_dir: runs/finetune-logs
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {dirpath: runs/finetune, save_last: true}
