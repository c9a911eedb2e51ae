"""Make a model's basis by the recipe that its options give, once, and keep it in a file."""

import json
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass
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
    orthonormal_basis,
    read_corpus,
    unit,
)
from lm_eval_uspace.model.lens.published import FIX, fetch_lens, read_jacobian
from lm_eval_uspace.model.lens.pullback import Pullbacks
from lm_eval_uspace.model.lens.terms import load_terms
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import (
    Json,
    cache_dir,
    digest,
    file_digest,
    locked,
    write_atomically,
)

logger = logging.getLogger(__name__)

FORMAT = 1


@dataclass(frozen=True)
class Basis:
    """The four directions of U-Space for one model and block."""

    matrix: Tensor
    """[d, 4]"""
    about: Json
    """How it was made: the model, block, words and, for a fit, passages and agreement."""

    def save(self, path: Path) -> None:
        about = json.dumps({**self.about, "format": FORMAT})
        write_atomically(path, save({"basis": self.matrix.contiguous()}, {"about": about}))

    @classmethod
    def load(cls, path: Path) -> "Basis":
        try:
            if path.suffix == ".npz":  # As the authors store theirs.
                with np.load(path, allow_pickle=False) as arrays:
                    return cls(torch.tensor(arrays["U"], dtype=torch.float32), {})
            with safe_open(path, "pt") as file:
                about = json.loads((file.metadata() or {}).get("about", "{}"))
                matrix = file.get_tensor("basis").float()
        except (OSError, ValueError, KeyError, BadZipFile, SafetensorError) as error:
            raise UspaceError(f"{path} holds no readable `basis` ({error}). {FIX}") from error
        if about.get("format", FORMAT) > FORMAT:
            raise UspaceError(f"The basis {path} is in a newer format. Upgrade lm-eval-uspace.")
        return cls(matrix, about)


class BasisMaker:
    """Checks all that it can as it is built, without the model's weights."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        options = spec.options
        if options.lens == "off":
            raise UspaceError("lens=off makes no basis. Drop it, or choose lens=fit.")
        self.lens = None if options.lens in ("auto", "fit") else fetch_lens(options.lens)
        self.ready_made = None
        if self.lens and options.corpus:
            raise UspaceError(f"corpus is only for a fit, but the lens is {options.lens}. {FIX}")
        if self.lens and self.lens.suffix in (".safetensors", ".npz"):
            self.ready_made = self._checked(Basis.load(self.lens))
            return
        self.terms = load_terms(spec.tokenizer, options.terms)
        if options.gain == "effective":
            spec.architecture.gain_offset()
        if self.lens and spec.weights.adapted:
            logger.warning(
                "The lens %s is of the base model, but an adapter or delta changes its Jacobian. "
                "Unless it was made for the adapted model, use lens=fit.",
                options.lens,
            )
        if self.lens:
            width = spec.architecture.width
            self.jacobian = read_jacobian(self.lens, model=spec.name, block=spec.block, width=width)
        else:
            self.passages = encode_passages(spec.tokenizer, read_corpus(options.corpus))

    @cached_property
    def recipe(self) -> Json:
        """With the model and block, this decides the basis."""
        if self.ready_made:
            return {"source": "file", "sha256": digest(self.ready_made.matrix.tolist())}
        return {
            "source": "published" if self.lens else "fit",
            "sha256": file_digest(self.lens) if self.lens else digest(self.passages),
            "terms_sha256": digest(self.terms.used),
            "gain": self.spec.options.gain,
            "final_norm": self.spec.architecture.norm_path.rpartition(".")[2],
        }

    def make(self, load_model: Callable[[], PreTrainedModel]) -> Basis:
        """From the cache if it is there. Only otherwise is `load_model` called."""
        spec = self.spec
        if self.ready_made:
            weights = spec.identity.weights_sha256
            if self.ready_made.about.get("weights_sha256", weights) != weights:
                logger.warning(
                    "The basis %s was made from other weights (%s). That is sound only if these "
                    "are a quantised copy of them; otherwise use lens=fit.",
                    self.lens,
                    self.ready_made.about.get("model"),
                )
            return self.ready_made
        return self.at_blocks([spec.block], load_model)[spec.block]

    def at_blocks(
        self, blocks: list[int], load_model: Callable[[], PreTrainedModel]
    ) -> dict[int, Basis]:
        """Those that the cache lacks are fitted together. A published lens is of one block only."""
        paths = {block: self._cache_path(block) for block in blocks}
        bases = _cached(paths)
        if lacking := [block for block in blocks if block not in bases]:
            unfinished = paths[lacking[0]].with_suffix(".unfinished")
            with locked(unfinished.with_suffix(".lock"), "Another job is fitting this basis"):
                bases = _cached(paths, quiet=True)
                if lacking := [block for block in blocks if block not in bases]:
                    pullbacks = Pullbacks(
                        find_architecture(load_model(), self.spec.options), unfinished
                    )
                    for block, basis in self._build(pullbacks, lacking).items():
                        basis.save(paths[block])
                        bases[block] = basis
                    pullbacks.forget()
        return bases

    def _cache_path(self, block: int) -> Path:
        key = digest([FORMAT, asdict(self.spec.identity), block, self.recipe])
        return cache_dir() / "bases" / f"{key[:24]}.safetensors"

    def _build(self, pullbacks: Pullbacks, blocks: list[int]) -> dict[int, Basis]:
        spec, terms, architecture = self.spec, self.terms, pullbacks.architecture
        rows = architecture.head_rows(terms.tokens) * architecture.gain(spec.options.gain)
        about = {
            "model": spec.name,
            "weights_sha256": spec.identity.weights_sha256,
            "block": spec.block,
            "lens": spec.options.lens if self.lens else "fit",
            "recipe": self.recipe,
            "words": terms.used,
            "dropped_words": terms.dropped,
            "versions": {
                name: version(name) for name in ("lm-eval-uspace", "torch", "transformers")
            },
        }
        if self.lens:
            directions = unit(rows.double() @ self.jacobian.double())
            return {spec.block: Basis(orthonormal_basis(terms.weights @ directions), about)}
        logger.info("Fitting the U-Space basis. It is cached, and resumes if it is interrupted.")
        bases = {}
        for block, fit in fit_bases(pullbacks, blocks, rows, terms.weights, self.passages).items():
            skipped = {str(number): why for number, why in fit.skipped.items()}
            own = {
                "block": block,
                "passages": fit.passages,
                "skipped": skipped,
                "halves": fit.halves,
            }
            bases[block] = Basis(fit.basis, about | own)
        return bases

    def _checked(self, basis: Basis) -> Basis:
        matrix, width, block = basis.matrix, self.spec.architecture.width, self.spec.block
        if self.spec.options.terms:
            problem = "is finished, so terms would change nothing"
        elif matrix.shape != (width, 4):
            problem = f"has shape {tuple(matrix.shape)}, but this model needs ({width}, 4)"
        elif not torch.allclose(matrix.T @ matrix, torch.eye(4), atol=1e-2):
            problem = "does not have finite, orthonormal columns"
        elif basis.about.get("block", block) != block:
            problem = f"is for block {basis.about['block']}, but the read-out block is {block}"
        else:
            return basis
        raise UspaceError(f"The basis {self.lens} {problem}. {FIX}")


def _cached(paths: dict[int, Path], *, quiet: bool = False) -> dict[int, Basis]:
    bases = {}
    for block, path in paths.items():
        try:
            bases[block] = Basis.load(path)
        except UspaceError:
            if path.is_file() and not quiet:
                logger.warning("The cached basis %s is damaged. It is made again.", path)
    return bases
