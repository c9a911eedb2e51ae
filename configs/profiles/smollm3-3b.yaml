# A small thinking model. It has no published lens, so the basis is fitted.
model: HuggingFaceTB/SmolLM3-3B
think_end_token: "</think>"
temperature: 0.6
top_p: 0.95
