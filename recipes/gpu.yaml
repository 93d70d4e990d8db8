# Full-size settings, to follow a training recipe.
data:
  size: 224
  batch_size: 128
  num_workers: 8
usmm:
  attack: [usmm, mifgsm, strongtransfer]
  max_images: 1000
trainer:
  max_epochs: 30
  precision: bf16-mixed
