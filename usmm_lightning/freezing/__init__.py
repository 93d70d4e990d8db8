"""The fast path: an eval-only copy of a network, optimised for input gradients."""
