"""How a server is asked: the part of a run's settings that `uspace-api` decides."""

import json
from dataclasses import asdict, dataclass

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json
from lm_eval_uspace.model.options import Options
from lm_eval_uspace.model.sampling import (
    Generation,
    choose_budgets,
    choose_sampling,
    stop_strings,
)


@dataclass(frozen=True)
class Requests:
    """To `ServerModel` what a `Setup` is to a recorder."""

    generation: Generation
    system: str | None = None
    form: str = "user"
    """`user` for our tasks. A stock task's prompt is one `task` text, or `messages` as JSON."""

    @classmethod
    def choose(cls, options: Options, gen_kwargs: Json, system: str | None) -> "Requests":
        if "think_budget" in gen_kwargs or options.think_budget:
            raise UspaceError("A server cannot be made to end its thinking. Drop think_budget.")
        thinks = bool(options.thinking or (options.think_end_token and options.thinking is None))
        generation = Generation(
            **asdict(choose_sampling(gen_kwargs, options, {}, thinks)),
            budgets=choose_budgets(gen_kwargs, options, thinks, None),
            stop_strings=stop_strings(gen_kwargs.get("until")),
            stop_tokens=[],
        )
        return cls(generation, system)

    def settings(self) -> Json:
        prompt = {"format": self.form, "system": self.system}
        return {"prompt": prompt, "generation": self.generation.settings()}

    def messages(self, item: Item) -> list[Json]:
        if self.form == "messages":
            return list(json.loads(item.prompt))
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, {"role": "user", "content": item.prompt}]

    def fields(self, item: Item, stream: int) -> Json:
        """No stop string is among them: on the server it would also fire within the thinking."""
        generation = self.generation
        return {
            "max_tokens": generation.budgets[item.kind],
            "temperature": generation.temperature,
            "top_p": generation.top_p,
            "top_k": generation.top_k or None,  # It is no field of OpenAI's.
            "seed": stream % 2**31,
        }
