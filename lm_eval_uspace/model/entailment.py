"""Whether one text entails another, by the most likely label of an NLI model."""

from collections.abc import Sequence

from transformers import AutoModelForSequenceClassification

from lm_eval_uspace.model.text_model import TextCheckpoint, TextModel


class Entailment:
    def __init__(self, checkpoint: TextCheckpoint) -> None:
        labels = checkpoint.config.id2label
        found = [index for index, name in labels.items() if name.lower().startswith("entail")]
        if len(found) != 1 or len(labels) < 2:
            names = ", ".join(labels.values())
            raise checkpoint.error(
                f"is no NLI model that names its entailment label: it has {names}"
            )
        self.label = int(found[0])
        self.against = [int(i) for i, name in labels.items() if name.lower().startswith("contra")]
        self.model = TextModel(checkpoint, AutoModelForSequenceClassification)

    def __call__(self, pairs: Sequence[tuple[str, str]]) -> tuple[list[bool], list[bool]]:
        """For each premise and hypothesis: whether it is entailed, and whether it was cut."""
        if not pairs:
            return [], []
        logits, cut = self.model.read(pairs, lambda output, _mask: output.logits)
        return (logits.argmax(-1) == self.label).tolist(), cut

    def chances(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, float]]:
        """Of entailment and of contradiction. Without such a label, that is all the rest."""
        chances = self.model.read(pairs, lambda output, _mask: output.logits)[0].softmax(-1)
        entailed = chances[:, self.label]
        denied = chances[:, self.against].sum(-1) if self.against else 1 - entailed
        return list(zip(entailed.tolist(), denied.tolist(), strict=True))
