"""Fine-tune distilgpt2 on the Python language reference, with gradient checkpointing.

This is an ordinary transformers script. To run it on safecheckpoint, change only the command:

    safecheckpoint run --report examples/finetune.py
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"


def make_batches(text, steps, batch_size, length):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < length:
        raise SystemExit(f"The text has {len(tokens)} tokens, and one sequence needs {length}.")
    starts = torch.randint(len(tokens) - length + 1, (steps, batch_size, 1))
    return tokens[starts + torch.arange(length)]


def load_model(device, checkpointing):
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device).train()
    if checkpointing:
        # Newer releases of transformers have renamed the switch.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    return model


def train(model, batches):
    """Yield each step's loss, while its gradients are still on the model."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    for batch in batches.to(model.device):
        optimizer.zero_grad()
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        yield loss.item()
        optimizer.step()


def reference_text():
    """The language reference that ships with Python, by the Python Software Foundation."""
    return " ".join(" ".join(topics.values()).split())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on instead")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--no-checkpointing", action="store_true")
    args = parser.parse_args()

    torch.manual_seed(0)
    text = args.text.read_text(encoding="utf-8-sig") if args.text else reference_text()
    batches = make_batches(text, args.steps, args.batch_size, args.length)
    model = load_model("cuda" if torch.cuda.is_available() else "cpu", not args.no_checkpointing)
    losses = []
    with tqdm(train(model, batches), total=args.steps, desc="fine-tuning", unit="step") as bar:
        for loss in bar:
            losses.append(loss)
            bar.set_postfix(loss=f"{loss:.3f}")
    print("losses:", *(f"{loss:.6f}" for loss in losses))


if __name__ == "__main__":
    main()
