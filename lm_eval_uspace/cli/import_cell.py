"""Store one group of saved answers in its cell, and print what happened, for `uspace import`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lm_eval_uspace.data.draw import shuffled
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.grading.grader import open_cell
from lm_eval_uspace.scores.compute import absence_sentences, absent_score_reasons
from lm_eval_uspace.sources.files.collector import NO_TASK
from lm_eval_uspace.sources.files.opening import ImportSource
from lm_eval_uspace.sources.files.saved import SpooledAnswer
from lm_eval_uspace.sources.fill import MissingAnswersError, fill
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.store.shard import Shard
from lm_eval_uspace.store.verdicts import VerdictStore
from lm_eval_uspace.utils.console import print_safely
from lm_eval_uspace.utils.formatting import printable


class CellImporter:
    """Stores one model's saved answers to one task in a cell of a run.

    A *batch* is a set of requests that was sent to a provider's batch API. An item is *lost* if the
    task has it, but the batch's output has neither an answer nor an error for it. An item is
    *unanswered* if the files mention its request, but have no answer to it (`saved.failed`).
    """

    def __init__(self, source: ImportSource, setup: Setup, run: Run) -> None:
        self.source = source
        self.saved = source.saved  # The answers as read from the files, with their task and seed.
        self.setup = setup
        self.run = run
        self.cell = open_cell(run, self.saved.task, self.saved.cell_seed)

    def store(self, shard: Shard | None, *, is_subset: bool) -> None:
        """Store the answers and their labels, and print one line about them.

        Args:
            shard: The share of the items to import, or None for all.
            is_subset: Whether the batch deliberately asked for only some of the task's items. The
                other items then do not count as lost.
        """
        saved = self.saved
        lost_items = self._items_lost_from_batch() if saved.is_batch and not is_subset else []
        # A `SpooledAnswer` refers to an answer that we keep in a temporary file to save memory.
        file_ids = [spooled.item_id for spooled in saved.answers + saved.failed]
        # The shuffled order is fixed, so all shards split the ids in the same way.
        all_ids = shuffled(file_ids + [item.id for item in lost_items])
        shard_ids = self._plan(all_ids, shard)

        # This includes items that already have a trace. `fill` decides whether that trace is kept.
        answered = [spooled for spooled in saved.answers if spooled.item_id in shard_ids]
        # An item without an answer is missing only if it is in this shard and has no earlier trace.
        ids_without_trace = {item_id for item_id in shard_ids if not self._has_trace(item_id)}
        unanswered = [spooled for spooled in saved.failed if spooled.item_id in ids_without_trace]
        lost_items = [item for item in lost_items if item.id in ids_without_trace]

        # `_fill` also gets the unanswered and lost items, so that the cell records them as missing.
        for items in self._item_chunks(answered + unanswered, lost_items):
            self._fill(items)

        new_ids = [spooled.item_id for spooled in answered if spooled.item_id in ids_without_trace]
        missing_ids = [spooled.item_id for spooled in unanswered] + [item.id for item in lost_items]
        counts = f"{len(new_ids):,} imported, {len(answered) - len(new_ids):,} already there"
        sentences = [f"{saved.model}, {self.cell.name}: {counts}."]
        sentences += self._store_labels(answered)
        if missing_ids:
            sentences.append(
                f"{len(missing_ids):,} requests have no complete answer, such as {missing_ids[0]}, "
                "and count as missing until you send them again and import the answers."
            )
        if lost_items:
            sentences.append(
                "If you left items out of the batch on purpose, import it into a new run_dir with "
                "--subset."
            )
        sentences += self._describe_traces(new_ids)
        print_safely(printable(" ".join(sentences)))

    def _items_lost_from_batch(self) -> list[Item]:
        """Return the task's items that a batch's output does not mention, and that have no trace.

        For example, a provider may list expired requests in a separate file, and not in the output.
        """
        items = list(self.saved.task.items)
        mentioned_ids = self.saved.batch_ids
        absent = [
            item for item in items if item.id not in mentioned_ids and not self._has_trace(item.id)
        ]
        # If the absent items are exactly the task's last items, we assume that the user sent only
        # the first N, as with --limit. Those N are a random sample, so nothing counts as lost.
        n_present = len(items) - len(absent)
        only_first_items_were_sent = absent == items[n_present:]
        return [] if only_first_items_were_sent else absent

    def _plan(self, all_ids: list[str], shard: Shard | None) -> set[str]:
        """Record in the cell which of these items this command imports, and return their ids.

        The recorded items are the cell's *plan*, from which a report can tell if any are absent.
        """
        if self.saved.task.name == NO_TASK.name:
            # These answers belong to no task, so the cell has no fixed number of items. Update that
            # number, `cell.items.size`, to cover the earlier imports and this one.
            size = len(self.cell.planned_ids() | set(all_ids))
            self.cell = replace(self.cell, items=replace(self.cell.items, size=size))
        shard_ids = shard.select(all_ids) if shard else all_ids
        self.cell.plan(shard_ids)
        if shard:
            # Record this shard's items and the total, so that a missing shard can be noticed later.
            shard.note(self.cell, list(shard_ids), len(all_ids))
        return set(shard_ids)

    def _item_chunks(
        self, in_files: list[SpooledAnswer], lost_items: list[Item]
    ) -> Iterator[list[Item]]:
        """Yield the items of `in_files`, and then the lost items, in lists that fit in memory."""
        yield from self.saved.item_batches(in_files)  # Here "batch" only means a short list.
        if lost_items:
            yield lost_items

    def _fill(self, items: list[Item]) -> None:
        """Store a trace for each of these items that has an answer. Record the rest as missing."""
        try:
            fill(self.source, self.setup, self.run, {self.cell: items})
        except MissingAnswersError as error:
            # The error is expected for unanswered and lost items, but not for an item whose answer
            # is in the files.
            answered_ids = self.source.answers.keys()
            if any(request.item.id in answered_ids for request in error.requests):
                raise

    def _store_labels(self, answered: list[SpooledAnswer]) -> list[str]:
        """Store the ratings of these answers as labels, and return sentences that count them."""
        rated = [spooled for spooled in answered if spooled.label is not None]
        if not rated:
            return []
        verdicts = VerdictStore([self.run])
        n_right = n_wrong = n_unusable = 0
        for spooled in rated:
            trace = self.cell.read(spooled.item_id)
            if trace.failure_status:  # A status such as `truncated`.
                n_unusable += 1
                continue
            is_right = bool(spooled.label)
            if is_right:
                n_right += 1
            else:
                n_wrong += 1
            file_name, line = _file_name_and_line(spooled)
            verdicts.add_rating(self.cell, trace, is_right, file_name, line)

        sentences = [f"Their ratings label {n_right:,} right and {n_wrong:,} wrong."]
        if n_unusable:
            sentences.append(
                f"{n_unusable:,} rated answers were cut off or unusable, so they get no label."
            )
        return sentences

    def _describe_traces(self, item_ids: list[str]) -> list[str]:
        """Return sentences on how these items' traces were made, and which scores they lack."""
        absence_reasons: dict[str, str] = {}  # From a score's name to why it cannot be computed.
        n_retokenised = 0
        for item_id in item_ids:
            trace = self.cell.read(item_id)
            absence_reasons.update(absent_score_reasons(trace))
            n_retokenised += trace.retokenised
        sentences = []
        if n_retokenised:
            sentences.append(
                f"{n_retokenised:,} came as text and were tokenised again, so their scores are "
                "approximate."
            )
        return sentences + absence_sentences(absence_reasons)

    def _has_trace(self, item_id: str) -> bool:
        return self.cell.trace_path(item_id).exists()


def _file_name_and_line(spooled: SpooledAnswer) -> tuple[str, int]:
    """Return where an answer is in the user's files, such as ("log.jsonl", 7)."""
    answer = spooled.stored.read()  # This loads the whole answer from the temporary file.
    path, _, line = answer.where.rpartition(", line ")
    return Path(path).name, int(line)
