"""Checkpoints of a whole run. `checkpoints.py` tells the story of a save and of a resume.

The driver passes facts between the ranks, so they need no collective and no process group. Its own
objects are saved by the same code, as those of a group of one.

On the driver:

- `folder`: which steps a folder has, and how one appears or goes in a single rename.
- `parts`: takes a group, the driver's objects or a stream through each phase.
- `plan`: checks that the ranks' tensors fit together, and chooses who writes each.

On a rank:

- `entries`: modules, optimizers and the rest, as named values that are the same in any sharding.
- `saving`, `loading`: the phases.
- `records`: the rank's own file, which has all but the tensors.
- `shards`: the tensors, through `torch.distributed.checkpoint`.
- `gradients`: which of them are part of the state.
- `random_state`: the process's random generators.

On both, `checksums`.
"""

from controller.checkpoints.checkpoints import Checkpoints

__all__ = ["Checkpoints"]
