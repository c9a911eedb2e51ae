"""What `uspace score` and `study` add to a cell, under `<root>/<method>/<settings' hash>/`."""

from dataclasses import dataclass

from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.cell import Cell, read_json
from lm_eval_uspace.utils.files import Json, digest, write_json

ADDED, STUDIES = "added", "studies"


@dataclass(frozen=True, eq=False)
class StoredScore:
    """One method under one set of settings. Values under other settings are kept beside it."""

    cell: Cell
    method: str
    scores: list[str]
    """The names of the scores that the method gives."""
    settings: Json
    cost: dict[str, int]
    """Per item: further `passes`, further `samples`, and `labels` (1 if it is supervised)."""
    root: str = ADDED
    """`STUDIES` for values that are no scores of the run, but have a section of their own."""

    @property
    def artifact_kind(self) -> str:
        return f"{self.root}/{self.method}/{digest(self.settings)[:12]}"

    def start(self) -> None:
        """Make these settings the ones that reports show for the method."""
        fields = {"scores": self.scores, "settings": self.settings, "cost": self.cost}
        write_json(self.cell.path / self.artifact_kind / "method.json", fields)
        write_json(self.cell.path / self.root / self.method / "current.json", fields)

    def withdraw(self) -> None:
        """Reports no longer show the method for this cell."""
        (self.cell.path / self.root / self.method / "current.json").unlink(missing_ok=True)

    def artifact(self, item_id: str, key: str) -> Artifact:
        """For `id`, `values` (None where undefined) and `counts` (summed in reports)."""
        return self.cell.artifact(f"{self.artifact_kind}/items", item_id, key)

    def records(self) -> dict[str, Json]:
        """What the slots hold, by item id."""
        return self.cell.records(f"{self.artifact_kind}/items")


def stored_scores(cell: Cell, root: str = ADDED) -> list[StoredScore]:
    """Each method that was added to the cell, under its latest settings."""
    paths = sorted(cell.path.glob(f"{root}/*/current.json"))
    return [
        StoredScore(cell, path.parent.name, **read_json(path), root=root)
        for path in paths
        if path.parent.name.isidentifier()
    ]
