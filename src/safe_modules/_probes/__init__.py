"""Internal. What only looks at a job, and what is concluded from that, for both the watchers and the check.

`waits` reads which collectives a rank waits in, and `deadlock` judges the ranks' waits together. `models` knows which
weights a library keeps equal across ranks, `fingerprints` reads them without waiting for the device, and `parting` says
why they may differ. `deadlock` and `parting` need no torch.
"""
