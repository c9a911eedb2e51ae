# The paper's setting (Braun et al. 2026).
model: Qwen/Qwen3.5-27B
revision: fc05daec18b0a78c049392ed2e771dde82bdf654
thinking: true
think_end_token: "</think>"
max_gen_toks: 65536
temperature: 1.0
top_p: 0.95
top_k: 20
block: 42
gain: stored # As the authors do, though this model's norm multiplies by 1 + w.
lens: hf://neuronpedia/jacobian-lens@0731326edff4ae730ffc5356fe1a4728c748b3a6/qwen3.5-27b/jlens/Salesforce-wikitext/Qwen3.5-27B_jacobian_lens.pt
