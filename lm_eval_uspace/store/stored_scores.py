"""The results that `uspace score` and `uspace study` add to a cell.

A *method* is a baseline, a study or a user's formula. It can be run with different settings. The
cell has a folder for each choice of settings, and the folder's name is a hash of them:

    <root>/<method>/<hash>/method.json        the settings, the names of the scores and their cost
    <root>/<method>/<hash>/items/*.json       one item's values under those settings
    <root>/<method>/current.json              a copy of the `method.json` that reports should use

`<root>` is `studies` for a study, and `added` for any other method.
"""

from dataclasses import dataclass

from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run_folder import read_json
from lm_eval_uspace.utils.files import Json, digest, write_json

ADDED_SCORES_FOLDER = "added"
STUDIES_FOLDER = "studies"


@dataclass(frozen=True, eq=False)
class StoredScore:
    """One method's results in one cell, under one set of the method's settings."""

    cell: Cell
    method: str
    scores: list[str]
    """The names of the scores that the method gives."""
    settings: Json
    """The method's own settings, such as its number of samples."""
    cost: dict[str, int]
    """What the method needs for each item, beyond the answer itself.

    The key "passes" counts extra forward passes, and "samples" counts extra generations. The key
    "labels" is 1 if the method is trained on verdicts.
    """
    root: str = ADDED_SCORES_FOLDER
    """`ADDED_SCORES_FOLDER` for a score, or `STUDIES_FOLDER` for the values of a study."""

    @property
    def artifact_kind(self) -> str:
        """The folder for these settings, relative to the cell: `added/p_true/<hash>`, for example.

        `Cell` calls a subfolder of artifacts a *kind*. This is unrelated to an item's kind.
        """
        return f"{self.root}/{self.method}/{digest(self.settings)[:12]}"

    @property
    def formula_version(self) -> str | None:
        """The version of a user's formula, or None for any other method.

        The version is a hash of the function's code. Results from releases before 0.4 have no
        version, so their `file_sha256`, a hash of the function's whole file, is returned instead.
        """
        if "function" not in self.settings:  # Only a user's formula names its Python function.
            return None
        return str(self.settings.get("version") or self.settings.get("file_sha256"))

    def make_current(self) -> None:
        """Store the settings, and make reports show the results that are computed under them."""
        fields = {"scores": self.scores, "settings": self.settings, "cost": self.cost}
        write_json(self.cell.path / self.artifact_kind / "method.json", fields)
        write_json(self.cell.path / self.root / self.method / "current.json", fields)

    def withdraw(self) -> None:
        """Stop reports from showing the method for this cell. The items' values are kept."""
        (self.cell.path / self.root / self.method / "current.json").unlink(missing_ok=True)

    def artifact(self, item_id: str, key: str) -> Artifact:
        """Return the artifact for one item's result.

        `key` is a hash of the inputs that the result is computed from. The artifact stores:

        - `id`: the item's id.
        - `values`: the value of each score, or None if the score is undefined for this item.
        - `counts`: counters such as `{"too_few_samples": 1}`, which reports sum over the items.
        """
        return self.cell.artifact(f"{self.artifact_kind}/items", item_id, key)

    def records(self) -> dict[str, Json]:
        """Return the stored results by item id."""
        return self.cell.records(f"{self.artifact_kind}/items")


def stored_scores(cell: Cell, root: str = ADDED_SCORES_FOLDER) -> list[StoredScore]:
    """Return each method that was added to the cell, under its current settings."""
    methods = []
    for path in sorted(cell.path.glob(f"{root}/*/current.json")):
        method = path.parent.name
        # Skip a stray copy such as `p_true (copy)`. A real method's name is a Python identifier.
        if method.isidentifier():
            # The file has `scores`, `settings` and `cost`, as `make_current` wrote them.
            methods.append(StoredScore(cell, method, root=root, **read_json(path)))
    return methods
