# Does the installation work? Too few items for length control, so auroc_lc is NaN.
model: uspace-hf
model_args:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
tasks:
  - uspace_demo
limit: 32
gen_kwargs:
  max_gen_toks: 64
