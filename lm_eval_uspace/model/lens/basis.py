"""Make a model's basis as its options ask, and cache it in a file.

The `lens` option chooses one of three ways:

- "auto" or "fit" fits the basis with backward passes through the model (`fit.py`).
- A .pt or .npy file is a published lens, from which the basis is computed.
- A .safetensors or .npz file is a ready-made basis, which is only checked.

In shapes, d is the size of the model's hidden state.
"""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from transformers import PreTrainedModel

from lm_eval_uspace.model.architecture import find_architecture
from lm_eval_uspace.model.lens.fit import (
    encode_passages,
    fit_bases,
    normalise_rows,
    orthonormal_basis,
    read_corpus,
)
from lm_eval_uspace.model.lens.published import FIT_INSTEAD_ADVICE, fetch_lens, read_jacobian
from lm_eval_uspace.model.lens.pullback import Pullbacks
from lm_eval_uspace.model.lens.terms import load_terms
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import (
    Json,
    cache_dir,
    digest,
    file_digest,
    file_lock,
    write_atomically,
)

logger = logging.getLogger(__name__)

FORMAT = 1
"""The version of the layout of a basis's file."""
LIBRARIES = ("lm-eval-uspace", "torch", "transformers")
"""The packages whose versions are recorded with a basis."""


@dataclass(frozen=True)
class Basis:
    """The four directions of U-Space for one model and block."""

    matrix: Tensor
    """The directions as the orthonormal columns of a [d, 4] matrix."""
    about: Json
    """A record of how it was made: the model, block, words and, for a fit, its passages."""

    def save(self, path: Path) -> None:
        """Write a safetensors file, with `about` in its metadata."""
        metadata = {"about": json.dumps({**self.about, "format": FORMAT})}
        write_atomically(path, save({"basis": self.matrix.contiguous()}, metadata))

    @classmethod
    def load(cls, path: Path) -> "Basis":
        """Read a file that `save` wrote, or a .npz file as the U-Space paper's authors write it."""
        try:
            if path.suffix == ".npz":
                with np.load(path, allow_pickle=False) as arrays:
                    return cls(torch.tensor(arrays["U"], dtype=torch.float32), about={})
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                about = json.loads(metadata.get("about", "{}"))
                matrix = file.get_tensor("basis").float()
        except (OSError, ValueError, KeyError, BadZipFile, SafetensorError) as error:
            raise UspaceError(
                f"{path} holds no readable `basis` ({error}). {FIT_INSTEAD_ADVICE}"
            ) from error
        if about.get("format", FORMAT) > FORMAT:
            raise UspaceError(f"The basis {path} is in a newer format. Upgrade lm-eval-uspace.")
        return cls(matrix, about)


class BasisMaker:
    """Makes one model's basis. Its constructor checks all that it can without the weights.

    Attributes:
        lens: The file that the `lens` option names, or None for a fit.
        ready_made: The basis in that file, if it holds a basis and not a lens.
        terms: The anchors and poles as tokens. A ready-made basis has none.
        jacobian: The [d, d] lens, if it is a published one.
        passages: The token ids of the texts to fit on, for a fit.

    Of the last three, only those that the chosen way needs are set.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        options = spec.options
        if options.lens == "off":
            raise UspaceError("lens=off makes no basis. Drop it, or choose lens=fit.")
        self.lens = None if options.lens in ("auto", "fit") else fetch_lens(options.lens)
        if self.lens and options.corpus:
            raise UspaceError(
                f"corpus is only for a fit, but the lens is {options.lens}. {FIT_INSTEAD_ADVICE}"
            )
        self.ready_made_basis: Basis | None = None
        if self.lens and self.lens.suffix in (".safetensors", ".npz"):
            self.ready_made_basis = Basis.load(self.lens)
            self._check_ready_made(self.ready_made_basis)
            return
        self.terms = load_terms(spec.tokenizer, options.terms)
        # The gain is the final norm's factor for each dimension. "effective" asks for the factor
        # that it really applies, which is either its weight w or 1 + w.
        if options.gain == "effective":
            spec.architecture.gain_offset()  # This raises now for an unknown kind of norm.
        if not self.lens:
            self.passages = encode_passages(spec.tokenizer, read_corpus(options.corpus))
            return
        # An adapter such as LoRA, or a delta (a checkpoint of differences), changes the weights.
        if spec.weights.has_adapter:
            logger.warning(
                "The lens %s is of the base model, but an adapter or delta changes its Jacobian. "
                "Unless it was made for the adapted model, use lens=fit.",
                options.lens,
            )
        width = spec.architecture.width
        self.jacobian = read_jacobian(self.lens, model=spec.name, block=spec.block, width=width)

    @cached_property
    def recipe(self) -> Json:
        """All that decides the basis, besides the model and the block. A run's settings hold it."""
        if self.ready_made_basis:
            return {"source": "file", "sha256": digest(self.ready_made_basis.matrix.tolist())}
        _, _, norm_name = self.spec.architecture.norm_path.rpartition(".")
        return {
            "source": "published" if self.lens else "fit",
            "sha256": file_digest(self.lens) if self.lens else digest(self.passages),
            "terms_sha256": digest(self.terms.used_words),
            "gain": self.spec.options.gain,
            "final_norm": norm_name,
        }

    def make(self, load_model: Callable[[], PreTrainedModel]) -> Basis:
        """Return the basis at the read-out block. `load_model` is called only if it is needed."""
        if not self.ready_made_basis:
            block = self.spec.block
            return self.bases_at_blocks([block], load_model)[block]
        our_weights = self.spec.identity.weights_sha256
        # A basis that does not record its weights is assumed to be of ours.
        basis_weights = self.ready_made_basis.about.get("weights_sha256", our_weights)
        if basis_weights != our_weights:
            logger.warning(
                "The basis %s was made from other weights (%s). That is sound only if these "
                "are a quantised copy of them; otherwise use lens=fit.",
                self.lens,
                self.ready_made_basis.about.get("model"),
            )
        return self.ready_made_basis

    def bases_at_blocks(
        self, blocks: list[int], load_model: Callable[[], PreTrainedModel]
    ) -> dict[int, Basis]:
        """Return the basis at each block. Those that the cache lacks are fitted together.

        With a published lens, only the read-out block may be asked for.
        """
        paths = {block: self._cache_path(block) for block in blocks}
        bases = _read_cached(paths, warn=True)
        missing = [block for block in blocks if block not in bases]
        if not missing:
            return bases
        # `Pullbacks` runs a fit's backward passes and saves each here, so that the fit can resume.
        # One folder serves all the missing blocks, and is named after the first.
        work_folder = paths[missing[0]].with_suffix(".unfinished")
        with file_lock(work_folder.with_suffix(".lock"), "Another job is fitting this basis"):
            # Another job may have made them while we waited for the lock.
            bases = _read_cached(paths, warn=False)
            missing = [block for block in blocks if block not in bases]
            if missing:
                architecture = find_architecture(load_model(), self.spec.options)
                pullbacks = Pullbacks(architecture, work_folder)
                for block, basis in self._build(pullbacks, missing).items():
                    basis.save(paths[block])
                    bases[block] = basis
                pullbacks.delete_saved_passes()
        return bases

    def _cache_path(self, block: int) -> Path:
        key = digest([FORMAT, self.spec.identity.model_dump(), block, self.recipe])
        return cache_dir() / "bases" / f"{key[:24]}.safetensors"

    def _build(self, pullbacks: Pullbacks, blocks: list[int]) -> dict[int, Basis]:
        """Compute the bases from the published lens, or else fit them."""
        architecture = pullbacks.architecture
        # A word's row is the direction in the last block's output that raises the word's logit.
        # It is the word's row of the output head, times the final norm's factors (its gain).
        rows = architecture.head_rows(self.terms.tokens) * architecture.gain(self.spec.options.gain)
        about = self._about()
        if self.lens:
            # The lens carries each word's direction back to the read-out block.
            directions = normalise_rows(rows.double() @ self.jacobian.double())
            contrasts = self.terms.weights @ directions  # Anchors minus poles, for each category.
            return {self.spec.block: Basis(orthonormal_basis(contrasts), about)}
        logger.info("Fitting the U-Space basis. It is cached, and resumes if it is interrupted.")
        fits = fit_bases(pullbacks, blocks, rows, self.terms.weights, self.passages)
        bases = {}
        for block, fit in fits.items():
            about_fit = {
                "block": block,
                "passages": fit.passages,
                "skipped": {str(number): reason for number, reason in fit.skipped.items()},
                # For each axis, the cosine between the bases from the two halves of the passages.
                "halves": fit.halves,
            }
            bases[block] = Basis(fit.basis, about | about_fit)
        return bases

    def _about(self) -> Json:
        """Return the part of `Basis.about` that a fit and a published lens have in common."""
        return {
            "model": self.spec.name,
            "weights_sha256": self.spec.identity.weights_sha256,
            "block": self.spec.block,
            "lens": self.spec.options.lens if self.lens else "fit",
            "recipe": self.recipe,
            "words": self.terms.used_words,
            "dropped_words": self.terms.dropped_words,
            "versions": {name: version(name) for name in LIBRARIES},
        }

    def _check_ready_made(self, basis: Basis) -> None:
        """Raise `UspaceError` unless a ready-made basis suits this model and its options."""
        matrix = basis.matrix
        width = self.spec.architecture.width
        block = self.spec.block
        if self.spec.options.terms:
            problem = "is finished, so terms would change nothing"
        elif matrix.shape != (width, 4):
            problem = f"has shape {tuple(matrix.shape)}, but this model needs ({width}, 4)"
        # The tolerance allows for a basis that was stored with few digits. NaN fails too.
        elif not torch.allclose(matrix.T @ matrix, torch.eye(4), atol=1e-2):
            problem = "does not have finite, orthonormal columns"
        elif basis.about.get("block", block) != block:
            problem = f"is for block {basis.about['block']}, but the read-out block is {block}"
        else:
            return
        raise UspaceError(f"The basis {self.lens} {problem}. {FIT_INSTEAD_ADVICE}")


def _read_cached(paths: dict[int, Path], *, warn: bool) -> dict[int, Basis]:
    """Return the bases whose files can be read, by block. `warn` logs those that are damaged."""
    bases = {}
    for block, path in paths.items():
        try:
            bases[block] = Basis.load(path)
        except UspaceError:
            if warn and path.is_file():
                logger.warning("The cached basis %s is damaged. It is made again.", path)
    return bases
