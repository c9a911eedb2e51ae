"""Read `--cascade A:B` and `--cost A=4,B=32`, and check that the answers allow that cascade."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.numbers.model_names import find_one_of, find_two_models
from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import join_with_and


@dataclass(frozen=True, eq=False)
class CascadePlan:
    """The two models of a cascade, with their prices."""

    first: str
    """The model that answers every question."""
    second: str
    """The model that answers the questions on which the first model is least sure."""
    prices: tuple[float, float]
    """What one unit of length, such as a token, costs with the first model and with the second."""
    cells: Sequence[ScoredCell]
    """The cells of both models, except for cells without answers."""

    @property
    def tasks(self) -> list[str]:
        """The tasks on which both models have answered some of the same items."""
        shared = []
        for task in dict.fromkeys(cell.task for cell in self.cells):
            first_cells, second_cells = self.cells_of(task)
            first_items = {item for cell in first_cells for item in cell.matched_ids}
            second_items = {item for cell in second_cells for item in cell.matched_ids}
            if first_items & second_items:
                shared.append(task)
        return shared

    def cells_of(self, task: str) -> tuple[list[ScoredCell], list[ScoredCell]]:
        """Return the first model's cells of a task, and the second's."""
        cells = [cell for cell in self.cells if cell.task == task]
        first_cells = [cell for cell in cells if cell.model == self.first]
        second_cells = [cell for cell in cells if cell.model == self.second]
        return first_cells, second_cells


def plan_cascade(
    models: str | None, costs: Sequence[str], table: AnswerTable
) -> CascadePlan | None:
    """Return the cascade that the user asked for, or None if `--cascade` was not given.

    Args:
        models: The value of `--cascade`, such as "A:B".
        costs: The values of `--cost`, such as ["A=4", "B=32"]. A model's default price is 1.
        table: The answers of all models.

    Raises:
        UspaceError: If a value cannot be read, or the two models' answers do not fit together.
    """
    if not models:
        if costs:
            raise UspaceError("--cost gives the prices of a cascade. Add --cascade A:B.")
        return None
    first, second = find_two_models(models, table, "--cascade")
    prices = _read_prices(",".join(costs), [first, second], table) if costs else {}
    cells = [cell for cell in table.cells if cell.model in (first, second) and len(cell.ids) > 0]
    plan = CascadePlan(first, second, (prices.get(first, 1), prices.get(second, 1)), cells)
    tasks = plan.tasks
    if not tasks:
        raise UspaceError(
            f"--cascade needs the same questions of {first} and {second}, and they share none. "
            "Give a table the column `id` or `question`, or join two tasks with --same-task A=B."
        )
    # The units of length, such as tokens or characters. A cell's unit is "" if it is unknown.
    units = sorted({cell.info.unit for cell in cells if cell.task in tasks} - {""})
    has_both_prices = first in prices and second in prices
    if len(units) > 1 and not has_both_prices:
        raise UspaceError(
            f"The lengths of {first} and {second} are in {join_with_and(units)}, so their costs "
            "cannot be added. Give each model's price for its own unit: --cost A=PRICE,B=PRICE."
        )
    return plan


def _read_prices(text: str, models: list[str], table: AnswerTable) -> dict[str, float]:
    """Return {model name: price} for a text such as `A=4` or `A=4,B=32`.

    A model's name may itself contain commas, so the text cannot simply be split at every comma.
    But there are at most two entries, one for each model. So this function tries the whole text as
    one entry, and tries each comma as the separator between two entries. For `A=4,B=32`, it tries
    ["A=4,B=32"] and ["A=4", "B=32"]. Exactly one of these attempts must succeed.
    """
    splits = [[text]]
    for position, character in enumerate(text):
        if character == ",":
            splits.append([text[:position], text[position + 1 :]])
    valid_readings = []
    for parts in splits:
        entries = [_read_price(part, models, table) for part in parts]
        prices = dict(entry for entry in entries if entry is not None)
        # `prices` is shorter than `parts` if a part is invalid, or both parts name the same model.
        if len(prices) == len(parts):
            valid_readings.append(prices)
    if len(valid_readings) != 1:
        raise UspaceError(
            f"Cannot read --cost {text}. Write a price above 0 for each model, as in A=0.5,B=4. "
            f"A stands for {models[0]} and B for {models[1]}, or you can use their names."
        )
    return valid_readings[0]


def _read_price(text: str, models: list[str], table: AnswerTable) -> tuple[str, float] | None:
    """Return the model and the price in a text such as `A=4`, or None if either is invalid."""
    name, _, number = text.rpartition("=")  # At the last "=", since a name may contain one.
    name = name.strip()
    try:
        price = float(number.strip())
    except ValueError:
        return None
    # "A" and "B" mean the first and the second model, unless one of the two has that name.
    by_letter = {"a": models[0], "b": models[1]}
    is_letter = name.lower() in by_letter and name.lower() not in map(str.lower, models)
    # `find_one_of` returns None unless the name matches exactly one of the two models.
    model = by_letter[name.lower()] if is_letter else find_one_of(name, models, table)
    return (model, price) if model and 0 < price < math.inf else None
