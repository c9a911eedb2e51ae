# The paper's small setting (Braun et al. 2026).
model: Qwen/Qwen3.5-4B
revision: 851bf6e806efd8d0a36b00ddf55e13ccb7b8cd0a
thinking: true
think_end_token: "</think>"
max_gen_toks: 16384
temperature: 1.0
top_p: 0.95
top_k: 20
block: 20
gain: stored # As the authors do, though this model's norm multiplies by 1 + w.
lens: hf://neuronpedia/jacobian-lens@0731326edff4ae730ffc5356fe1a4728c748b3a6/qwen3.5-4b/jlens/Salesforce-wikitext/Qwen3.5-4B_jacobian_lens_n1000.pt
