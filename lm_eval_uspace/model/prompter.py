"""How a run prompts, samples and stops: all of it settled before any weights load."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property

from lm_eval.models.utils import resolve_max_length

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json
from lm_eval_uspace.model.chat import Chat
from lm_eval_uspace.model.generation import choose_generation
from lm_eval_uspace.model.sampling import Generation, Sampling
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.model.thinking import SWITCHES, Marker
from lm_eval_uspace.model.transcript import Rules


@dataclass(frozen=True)
class Setup:
    """One way of asking a model. A run folder holds the answers under one setup."""

    spec: ModelSpec
    chat: Chat
    marker: Marker | None
    generation: Generation

    @classmethod
    def choose(
        cls,
        spec: ModelSpec,
        gen_kwargs: Json,
        system: str | None = None,
        context: int | None = None,
    ) -> "Setup":
        """Default budgets take at most half of `context`, which is the spec's unless given."""
        chat, marker = spec.chat(system)
        own = spec.checkpoint_generation
        generation = choose_generation(
            gen_kwargs, spec.options, own, chat, marker, context or spec.context
        )
        return cls(spec, chat, marker, generation)

    @classmethod
    def stored(cls, spec: ModelSpec, settings: Json) -> "Setup":
        """From a run's manifest."""
        prompt, generation = settings["prompt"], Generation(**settings["generation"])
        if prompt["format"] != "task":
            return cls(spec, *spec.chat(prompt["system"]), generation)
        chat = Chat(spec.tokenizer, "task", prompt["template_args"])
        return cls(spec, chat, settings["marker"] and Marker(**settings["marker"]), generation)

    @property
    def is_stock(self) -> bool:
        """Whether a stock task makes the prompts, and lm-eval's `hf` model sets the rules."""
        return self.chat.format == "task"

    @cached_property
    def rules(self) -> Rules:
        stops, think_budget = self.generation.stop_tokens, self.generation.think_budget
        return Rules(self.chat.tokenizer, stops, self.marker, think_budget, self.is_stock)

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.generation.temperature, self.generation.top_p, self.generation.top_k)

    @property
    def thinking_unsure(self) -> bool:
        """Whether it runs as a model that does not think only because its template shows none."""
        said = self.spec.options.thinking is not None or any(
            name in (self.spec.options.chat_template_args or {}) for name in SWITCHES
        )
        return self.marker is None and not said and not self.is_stock

    def settings(self) -> Json:
        return {
            "prompt": self.chat.settings(),
            "marker": asdict(self.marker) if self.marker else None,
            "generation": self.generation.settings(),
        }

    @cached_property
    def prompt_room(self) -> int:
        """For a stock task: `hf` keeps this many tokens at the end of a prompt."""
        limit = self.spec.load_args.get("max_length") or resolve_max_length(
            self.spec.config, self.chat.tokenizer
        )
        budget = self.generation.budgets["short"]
        if limit <= budget:
            raise UspaceError(
                f"A budget of {budget} fills the context of {limit}. Lower max_gen_toks."
            )
        return int(limit - budget)

    def prompts(self, task: str, items: Sequence[Item]) -> list[list[int]]:
        prompts = [self.chat.encode(item.prompt) for item in items]
        if self.is_stock:
            prompts = [ids[-self.prompt_room :] for ids in prompts]
        self.check_fit(task, items, prompts)
        return prompts

    def fits(self, task: str, items: Sequence[Item]) -> bool:
        try:
            self.prompts(task, items)
        except UspaceError:
            return False
        return True

    def check_fit(self, task: str, items: Sequence[Item], prompts: Sequence[list[int]]) -> None:
        """A prompt that does not fit is an error, never cut."""
        context, budgets = self.spec.context, self.generation.budgets
        for kind in {item.kind for item in items}:
            self._check_room_to_answer(budgets[kind])
        sizes = [(len(ids), item) for ids, item in zip(prompts, items, strict=True)]
        over = [(n, item) for n, item in sizes if context and n + budgets[item.kind] > context]
        if context and over:
            length, item = max(over, key=lambda pair: pair[0])
            fix = "Choose a model with a longer context"
            if length < context:
                fix = f"Lower the budget with --gen_kwargs max_gen_toks={context - length}"
            raise UspaceError(
                f"{len(over)} of the prompts of {task} do not fit. The longest, item {item.id}, "
                f"has {length} tokens; with a budget of {budgets[item.kind]} that passes the "
                f"model's context of {context}. {fix}."
            )

    def _check_room_to_answer(self, budget: int) -> None:
        if (thinking := self.generation.think_budget) is None:
            return
        # The marker, one token of answer and the stop token.
        least = thinking + len(self.rules.closing) + 2
        if budget < least:
            raise UspaceError(
                f"think_budget={thinking} leaves no room to answer within the budget of {budget} "
                f"tokens. Lower it, or raise max_gen_toks well above {least - 1}."
            )
