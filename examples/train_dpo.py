"""Direct preference optimization (DPO) of a transformers model, on one device.

    python examples/train_dpo.py CONFIG OUTPUT_DIRECTORY --steps 1000

CONFIG needs `objective: preference` and `batch_format: transformers`, and may set `sequence.packing: true`.
"""

import argparse
import copy
from itertools import islice

import torch
from torch.nn.functional import cross_entropy, logsigmoid, pad
from transformers import AutoModelForImageTextToText, AutoProcessor

from energon_mm import build_loader, load_config, sum_sample_losses


def compute_log_probabilities(model, view):
    """Return the log probability of each sample's answer."""
    logits = model(**{key: value for key, value in view.items() if key not in ("labels", "rejected")}).logits
    # The logits at one position predict the label at the next, and the first label of a row is never a target.
    losses = cross_entropy(logits[:, :-1].float().transpose(1, 2), view["labels"][:, 1:], reduction="none")
    return -sum_sample_losses(pad(losses, (1, 0)), view)


def compute_dpo_loss(policy, reference, batch, beta):
    """Return the mean loss of the batch's pairs."""
    log_ratios = []
    for view in (batch, batch["rejected"]):
        with torch.no_grad():
            reference_log_probabilities = compute_log_probabilities(reference, view)
        log_ratios.append(compute_log_probabilities(policy, view) - reference_log_probabilities)
    return -logsigmoid(beta * (log_ratios[0] - log_ratios[1])).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("output_directory")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--beta", type=float, default=0.1)
    parser.add_argument("--learning-rate", type=float, default=1e-6)
    options = parser.parse_args()

    config, device = load_config(options.config), "cuda" if torch.cuda.is_available() else "cpu"
    if (config.objective, config.batch_format) != ("preference", "transformers"):
        parser.error("CONFIG needs `objective: preference` and `batch_format: transformers`")
    # Evaluation mode turns dropout off, so that the two models differ only in their weights.
    policy = AutoModelForImageTextToText.from_pretrained(config.model.checkpoint, dtype=torch.float32).to(device).eval()
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=options.learning_rate)
    with build_loader(config, device=device) as loader:
        for step, batch in enumerate(islice(loader, options.steps), 1):
            loss = compute_dpo_loss(policy, reference, batch, options.beta)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(f"step {step}: loss {loss.item():.4f}")
    policy.save_pretrained(options.output_directory)
    AutoProcessor.from_pretrained(config.model.checkpoint).save_pretrained(options.output_directory)


if __name__ == "__main__":
    main()
