"""Fine-tune distilgpt2 with transformers' Trainer and LoRA, and print the peak of memory.

This is an ordinary script that does not checkpoint. To make it fit, change only the command:

    safecheckpoint run --fit examples/lora.py
"""

import argparse
import resource
import sys
import tempfile
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainingArguments,
    logging,
)

MODEL = "distilbert/distilgpt2"


def make_examples(count, length):
    """From the language reference that ships with Python, by the Python Software Foundation."""
    text = " ".join(" ".join(topics.values()).split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    starts = torch.randint(len(tokens) - length + 1, (count, 1))
    return [{"input_ids": row, "labels": row} for row in tokens[starts + torch.arange(length)]]


def peak_mebibytes():
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return resident / (2**20 if sys.platform == "darwin" else 2**10)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=256, help="tokens in a sequence")
    parser.add_argument(
        "--switch", action="store_true", help="turn on transformers' own checkpointing, to compare"
    )
    args = parser.parse_args()

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.manual_seed(0)
    examples = make_examples(args.steps * args.batch_size, args.length)
    adapters = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), adapters)
    with tempfile.TemporaryDirectory() as folder:
        options = TrainingArguments(
            folder,
            per_device_train_batch_size=args.batch_size,
            num_train_epochs=1,
            activation_checkpointing=args.switch,
            learning_rate=1e-3,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = Trainer(model, options, train_dataset=examples)
        trainer.remove_callback(PrinterCallback)
        loss = trainer.train().training_loss
    print(f"mean loss {loss:.4f}, peak {peak_mebibytes():,.0f} MiB")


if __name__ == "__main__":
    main()
