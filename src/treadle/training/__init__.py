"""Training. To see how it works, read two files:

- `loop.py` has the epoch loop.
- `step/train_step.py` has `zero_grad`, forward, `backward` and `optimizer.step()`.

`trainer.py` is the public face, and `fit.py` lists the hooks that run between steps.
"""
