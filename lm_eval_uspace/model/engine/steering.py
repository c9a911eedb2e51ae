"""Steering: push the read-out block's output along one direction, at generated positions only."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lm_eval_uspace.model.architecture import block_output
from lm_eval_uspace.model.memory import send_to_device
from lm_eval_uspace.model.options import SteerOption
from lm_eval_uspace.store.trace import CATEGORIES, Floats32


@dataclass
class Steering:
    """Adds strength times the state's norm, along a unit direction."""

    direction: Tensor
    strength: float

    @classmethod
    def of(cls, steer: SteerOption, basis: Floats32 | None, width: int) -> "Steering":
        """The random direction is the same in every run of a model, whatever its seed."""
        if steer.kind in CATEGORIES:
            assert basis is not None
            return cls(torch.tensor(basis[:, CATEGORIES.index(steer.kind)]), steer.strength)
        normal = np.random.default_rng(0).normal(size=width)
        return cls(torch.tensor(normal / np.linalg.norm(normal)).float(), steer.strength)

    def apply(self, output: Tensor, generated: Tensor | bool) -> object:
        """A block's output, steered where `generated` [n, t] is true."""
        states = block_output(output)
        self.direction = self.direction.to(states.device)
        push = self.strength * states.float().norm(dim=-1, keepdim=True)
        if isinstance(generated, Tensor):
            push = push * send_to_device(generated, states.device)[..., None]
        steered = (states + push * self.direction).to(states.dtype)
        return steered if isinstance(output, Tensor) else (steered, *output[1:])
