"""Steering, which pushes the read-out block's output along one direction as the model generates.

The user asks for it with `steer=KIND:STRENGTH`, where KIND is a category of doubt or "random".
`ModelRunner.forward` applies the steering in a forward hook on the read-out block. Only generated
tokens are steered, so the prompt is read as usual.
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

    |h| is the Euclidean norm of h. So a strength of 0.1 moves every state by a tenth of its norm.
    """

    direction: Tensor
    """[hidden size] A unit vector."""
    strength: float

    @classmethod
    def from_option(cls, steer: SteerOption, basis: Floats32 | None, width: int) -> "Steering":
        """Build the steering that the user asked for.

        Args:
            steer: The user's KIND and STRENGTH. The kind "random" is a control experiment. Its
                direction is drawn with a fixed seed, and so is the same in every run of a model.
            basis: [hidden size, 4] A column for each category of doubt, in the order of
                `DOUBT_KINDS`. It may be None only if the kind is "random".
            width: The hidden size.
        """
        if steer.kind in DOUBT_KINDS:
            assert basis is not None
            direction = torch.tensor(basis[:, DOUBT_KINDS.index(steer.kind)])
        else:
            random_vector = np.random.default_rng(0).normal(size=width)
            direction = torch.tensor(random_vector / np.linalg.norm(random_vector)).float()
        return cls(direction, steer.strength)

    def apply(self, output: Tensor | tuple[Tensor, ...], generated: Tensor | bool) -> object:
        """Return a block's output with its hidden states steered.

        Args:
            output: The states [rows, positions, hidden size], or a tuple that begins with them.
            generated: A mask [rows, positions] of where to steer, or True for everywhere.
        """
        states = block_output(output)  # The tensor itself, or the first entry of the tuple.
        self.direction = self.direction.to(states.device)  # Stored, so that it is copied only once.
        # How far each state moves: [rows, positions, 1].
        distance = self.strength * states.float().norm(dim=-1, keepdim=True)
        if isinstance(generated, Tensor):
            # The mask is False within a prompt, which makes the distance 0 there.
            distance = distance * send_to_device(generated, states.device)[..., None]
        steered = (states + distance * self.direction).to(states.dtype)
        return steered if isinstance(output, Tensor) else (steered, *output[1:])
