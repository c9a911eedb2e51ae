"""Make a model's basis as its options ask, and cache it in a file.

The `lens` option says where the basis comes from:

- "fit" and "auto" fit the basis with backward passes through the model (`fit.py`).
- A .pt or .npy file is a published lens, from which the basis is computed.
- A .safetensors or .npz file is a ready-made basis, which is only checked.

If the model's profile names a lens, `merge_options` has already replaced "auto" with that lens.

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
"""The version of the file format that `Basis.save` writes."""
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
                # The authors name the matrix "U", and store no record of how it was made.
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
    """Makes one model's basis. The constructor checks the options, and does not load the weights.

    Attributes:
        lens_file: The file that the `lens` option names, which holds a published lens or a
            ready-made basis. None for a fit.
        ready_made_basis: The basis in that file. None for a fit or a published lens.
        terms: The anchors and poles as tokens. Set only for a fit or a published lens.
        jacobian: The [d, d] lens. Set only for a published lens.
        passages: The token ids of the texts to fit on. Set only for a fit.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        options = spec.options
        if options.lens == "off":
            raise UspaceError("lens=off makes no basis. Drop it, or choose lens=fit.")
        self.lens_file = None if options.lens in ("auto", "fit") else fetch_lens(options.lens)
        if self.lens_file and options.corpus:
            raise UspaceError(
                f"corpus is only for a fit, but the lens is {options.lens}. {FIT_INSTEAD_ADVICE}"
            )
        self.ready_made_basis: Basis | None = None
        if self.lens_file and self.lens_file.suffix in (".safetensors", ".npz"):
            self.ready_made_basis = Basis.load(self.lens_file)
            self._check_ready_made(self.ready_made_basis)
            return
        self.terms = load_terms(spec.tokenizer, options.terms)
        # The *gain* is the factor by which the final normalisation layer scales each dimension.
        # gain=stored takes it to be the layer's weight w. gain=effective uses the factor that the
        # layer really applies, which is w or, as in Gemma, 1 + w.
        if options.gain == "effective":
            # Called only to raise an error, before the weights load, if the factor is neither.
            spec.architecture.gain_offset()
        if not self.lens_file:
            self.passages = encode_passages(spec.tokenizer, read_corpus(options.corpus))
            return
        # `has_adapter` is true for an adapter such as LoRA, and for a delta (weight differences).
        if spec.weights.has_adapter:
            logger.warning(
                "The lens %s is of the base model, but an adapter or delta changes its Jacobian. "
                "Unless it was made for the adapted model, use lens=fit.",
                options.lens,
            )
        width = spec.architecture.width
        self.jacobian = read_jacobian(
            self.lens_file, model=spec.name, block=spec.block, width=width
        )

    @cached_property
    def recipe(self) -> Json:
        """The inputs that determine the basis, apart from the model and the block.

        The recipe is part of the cache key, and is also stored in a run's settings.
        """
        if self.ready_made_basis:
            return {"source": "file", "sha256": digest(self.ready_made_basis.matrix.tolist())}
        norm_name = self.spec.architecture.norm_path.split(".")[-1]  # "model.norm" gives "norm".
        return {
            "source": "published" if self.lens_file else "fit",
            "sha256": file_digest(self.lens_file) if self.lens_file else digest(self.passages),
            "terms_sha256": digest(self.terms.used_words),
            "gain": self.spec.options.gain,
            "final_norm": norm_name,
        }

    def make(self, load_model: Callable[[], PreTrainedModel]) -> Basis:
        """Return the basis at the read-out block. `load_model` is called only if it is needed."""
        if not self.ready_made_basis:
            block = self.spec.block
            return self.bases_at_blocks([block], load_model)[block]
        model_hash = self.spec.identity.weights_sha256
        # If the file does not say which weights the basis was made from, assume that they match.
        recorded_hash = self.ready_made_basis.about.get("weights_sha256", model_hash)
        if recorded_hash != model_hash:
            logger.warning(
                "The basis %s was made from other weights (%s). Use lens=fit, unless this model "
                "is a quantised copy of that one.",
                self.lens_file,
                self.ready_made_basis.about.get("model"),
            )
        return self.ready_made_basis

    def bases_at_blocks(
        self, blocks: list[int], load_model: Callable[[], PreTrainedModel]
    ) -> dict[int, Basis]:
        """Return the basis at each block. The bases that are not cached yet are made together.

        With a published lens, `blocks` must be just the read-out block, since `jacobian` was read
        for that block only.
        """
        paths = {block: self._cache_path(block) for block in blocks}
        bases = _read_cached(paths, warn=True)
        missing = [block for block in blocks if block not in bases]
        if not missing:
            return bases
        # The missing blocks share one fit, which saves its progress in this folder. The folder is
        # named after the first missing block's cache file.
        work_folder = paths[missing[0]].with_suffix(".unfinished")
        with file_lock(work_folder.with_suffix(".lock"), "Another process is fitting this basis"):
            # Another process may have made the missing bases while we waited for the lock.
            # Any damaged file was already logged above.
            bases = _read_cached(paths, warn=False)
            missing = [block for block in blocks if block not in bases]
            if missing:
                # `spec.architecture` has no weights, so find the same layers in the loaded model.
                architecture = find_architecture(load_model(), self.spec.options)
                # A fit runs its backward passes through this object, which saves each pass so that
                # an interrupted fit can resume. A published lens needs only its `architecture`.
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
        # [tokens, d] The output layer's weights for each anchor and pole token.
        head_rows = architecture.head_rows(self.terms.tokens)
        # [tokens, d] The direction in the last block's output that raises each token's logit.
        logit_directions = head_rows * architecture.gain(self.spec.options.gain)
        about = self._about()
        if self.lens_file:
            # Multiplying by the Jacobian maps each direction back to the read-out block.
            directions = normalise_rows(logit_directions.double() @ self.jacobian.double())
            # [4, d] For each category of doubt, the mean direction of its anchors minus that of its
            # poles. The [4, tokens] matrix `terms.weights` computes these differences of means.
            contrasts = self.terms.weights @ directions
            return {self.spec.block: Basis(orthonormal_basis(contrasts), about)}
        logger.info("Fitting the U-Space basis. It is cached, and resumes if it is interrupted.")
        fits = fit_bases(pullbacks, blocks, logit_directions, self.terms.weights, self.passages)
        bases = {}
        for block, fit in fits.items():
            about_fit = {
                "block": block,  # Replaces the read-out block in `about`.
                "passages": fit.passages,  # The number of passages that were used.
                # Why each unused passage was skipped, by the passage's number.
                "skipped": {str(number): reason for number, reason in fit.skipped.items()},
                # Each half of the passages also gives a basis. These are the cosines between the
                # two bases' directions. Values near 1 show that there were enough passages.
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
            "lens": self.spec.options.lens if self.lens_file else "fit",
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
        if self.spec.options.terms:  # The user's own word lists cannot change an existing basis.
            problem = "is ready-made, so the terms option would have no effect"
        elif matrix.shape != (width, 4):
            problem = f"has shape {tuple(matrix.shape)}, but this model needs ({width}, 4)"
        # The tolerance allows for a basis that was stored in low precision. A NaN fails this check.
        elif not torch.allclose(matrix.T @ matrix, torch.eye(4), atol=1e-2):
            problem = "does not have finite, orthonormal columns"
        elif basis.about.get("block", block) != block:
            problem = f"is for block {basis.about['block']}, but the read-out block is {block}"
        else:
            return
        raise UspaceError(f"The basis {self.lens_file} {problem}. {FIT_INSTEAD_ADVICE}")


def _read_cached(paths: dict[int, Path], *, warn: bool) -> dict[int, Basis]:
    """Return the bases whose files can be read, by block. With `warn`, log each damaged file."""
    bases = {}
    for block, path in paths.items():
        try:
            bases[block] = Basis.load(path)
        except UspaceError:
            if warn and path.is_file():
                logger.warning("The cached basis %s is damaged. It is made again.", path)
    return bases
