# The paper's setting (Braun et al. 2026).
model: google/gemma-4-31B-it
revision: 842da3794eaa0b77d5f08bae87a17459d91ff475
thinking: true
think_end_token: "<channel|>"
max_gen_toks: 65536
temperature: 1.0
top_p: 0.95
top_k: 64
block: 39
gain: stored
lens: hf://neuronpedia/jacobian-lens@0731326edff4ae730ffc5356fe1a4728c748b3a6/gemma-4-31b/jlens/Salesforce-wikitext/gemma-4-31B_jacobian_lens.pt
