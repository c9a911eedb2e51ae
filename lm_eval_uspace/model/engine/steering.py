"""Steering, which pushes the read-out block's output along one direction as the model generates.

The user asks for it with `steer=KIND:STRENGTH`. `ModelRunner.forward` applies it in a hook on that
block, to generated tokens only, so the prompt is read as usual.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lm_eval_uspace.model.architecture import block_output
from lm_eval_uspace.model.memory import send_to_device
from lm_eval_uspace.model.options import SteerOption
from lm_eval_uspace.store.trace import DOUBT_KINDS, Floats32


@dataclass
class Steering:
    """A change to each hidden state h, which becomes h + strength * |h| * direction.

    |h| is the length of h. So a strength of 0.1 moves every state by a tenth of its own length.
    """

    direction: Tensor
    """[hidden size] A unit vector."""
    strength: float

    @classmethod
    def from_option(cls, steer: SteerOption, basis: Floats32 | None, width: int) -> "Steering":
        """Build the steering that the user asked for.

        Args:
            steer: Its kind is either one of the four kinds of doubt, or "random" for comparison.
                The random direction is the same in every run of a model, whatever the run's seed.
            basis: [hidden size, 4] A column for each kind of doubt, in the order of `DOUBT_KINDS`.
                It may be None only for "random".
            width: The hidden size.
        """
        if steer.kind in DOUBT_KINDS:
            assert basis is not None
            direction = torch.tensor(basis[:, DOUBT_KINDS.index(steer.kind)])
        else:
            normal = np.random.default_rng(0).normal(size=width)
            direction = torch.tensor(normal / np.linalg.norm(normal)).float()
        return cls(direction, steer.strength)

    def apply(self, output: Tensor, generated: Tensor | bool) -> object:
        """Return a block's output with its hidden states steered.

        Args:
            output: The states [rows, positions, hidden size], or a tuple that begins with them.
            generated: A mask [rows, positions] of where to steer, or True for everywhere.
        """
        # This takes the states out of the tuple, if there is one.
        states = block_output(output)
        self.direction = self.direction.to(states.device)
        distance = self.strength * states.float().norm(dim=-1, keepdim=True)
        if isinstance(generated, Tensor):
            # The mask is False within a prompt, which makes the distance 0 there.
            distance = distance * send_to_device(generated, states.device)[..., None]
        steered = (states + distance * self.direction).to(states.dtype)
        return steered if isinstance(output, Tensor) else (steered, *output[1:])
