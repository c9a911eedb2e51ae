# The paper's setting (Braun et al. 2026). The tokenizer needs mistral-common.
model: mistralai/Magistral-Small-2507
revision: b3583a426ca23186681c4297926dfe9219be6161
prompt_format: magistral
thinking: true
think_end_token: "[/THINK]"
max_gen_toks: 32768
temperature: 0.7
top_p: 0.95
top_k: 0
block: 26
gain: stored
lens: https://github.com/s2labres/U-Space/raw/cce4d26/data/lens/magistral_block26.npy
