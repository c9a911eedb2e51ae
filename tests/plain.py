"""Slow, plain versions that the engine is held against. They share no code with it."""

import numpy as np
import torch


def forward(model, block, prompt, tokens):
    """Run one unbatched pass over a prompt and the tokens after it.

    Returns:
        The log-probabilities before each token, [tokens, vocabulary], and the block's output at
        each token, [tokens, hidden size].
    """
    ids = torch.tensor([[*prompt, *tokens]])
    with torch.no_grad():
        output = model(input_ids=ids, output_hidden_states=True, use_cache=False)
    logprobs = output.logits[0, len(prompt) - 1 : -1].double().log_softmax(-1)
    return logprobs.numpy(), output.hidden_states[block + 1][0, len(prompt) :].double().numpy()


def signals(logprobs, tokens):
    """Compute each token's four signals, by their names in a trace."""
    return {
        "logprob": logprobs[np.arange(len(tokens)), tokens],
        "entropy": -(np.exp(logprobs) * logprobs).sum(1),
        "mean_logprob": logprobs.mean(1),
        "top_logprob": np.sort(logprobs, 1)[:, -20:].mean(1),
    }


def nine_scores(logprobs, states, basis, tokens, marker):
    """Compute the paper's nine single-pass scores from the output of `forward`."""
    values = signals(logprobs, tokens)
    readout = tokens.index(marker) if marker in tokens else max(len(tokens) - 2, 0)
    z = states[readout] @ basis
    a_cone = np.linalg.norm(np.log1p(np.exp(2 * z / np.linalg.norm(z))))
    return {
        "length": len(tokens),
        "msp": -np.exp(values["logprob"][0]),
        "max_entropy": values["entropy"].max(),
        "mean_nll": -values["logprob"].mean(),
        "predictive_entropy": values["entropy"].mean(),
        "self_certainty": values["mean_logprob"].mean() + np.log(logprobs.shape[1]),
        "deepconf": values["top_logprob"].mean(),
        "a_cone": a_cone,
        "ulens": a_cone * values["entropy"][: readout + 1].mean(),
    }


def assert_trace_matches(trace, model, block, basis):
    """Check a trace's numbers against a plain pass, and return the output of that pass."""
    tokens = trace.token_ids.tolist()
    logprobs, states = forward(model, block, trace.prompt_ids.tolist(), tokens)
    for name, expected in signals(logprobs, tokens).items():
        np.testing.assert_allclose(getattr(trace, name), expected, atol=1e-4, err_msg=name)
    np.testing.assert_allclose(trace.coordinates, states @ basis, atol=1e-4)
    np.testing.assert_allclose(trace.state, states[trace.readout], atol=1e-4)
    return logprobs, states


PAPER_SCORES = (
    "length", "msp", "max_entropy", "mean_nll", "predictive_entropy", "self_certainty", "deepconf",
    "a_cone", "ulens",
)  # fmt: skip
