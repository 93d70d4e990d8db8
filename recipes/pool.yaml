# Train on frozen surrogates from surrogate.yaml, and validate on one that training never sees. It follows finetune.yaml.
#
# The live model alternates with them, which adds some white-box robustness. List it several times for
# more of that, or leave it out for the most robustness to transfer.
usmm:
  train_surrogates: [runs/a/last.ckpt, runs/b/last.ckpt, live]
  surrogates: {unseen: runs/unseen/last.ckpt}
