"""What ``--fit`` gains on each kind of job, against the library's own checkpoint switch.

A job is told whether to turn that switch on, and returns one training step.
"""

import functools
import os
import tempfile

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from .measure import interleaved_times, median_ratio, tensor_memory
from .tiles import fitting, llama, with_switch

PLAIN, SWITCH, FIT = "no checkpointing", "the library's switch", "--fit"
WORDS = 16_000


def language_model(is_switched, device, words=WORDS, layers=8):
    model = llama(words, 256, 896, layers).train().to(device)
    return with_switch(model) if is_switched else model


def step_of(model, loss):
    def step():
        loss().backward()
        model.zero_grad()

    return step


def _arguments(kind, device):
    return kind(
        os.path.join(tempfile.gettempdir(), "safecheckpoint-benchmark"),
        per_device_train_batch_size=8, max_steps=1, optim="sgd", bf16=False, save_strategy="no",
        activation_checkpointing=False, use_cpu=device == "cpu", report_to=[], disable_tqdm=True,
    )  # fmt: skip


def _step_of_trainer(trainer):
    from transformers import PrinterCallback

    trainer.remove_callback(PrinterCallback)
    return trainer.train


def trainer(is_switched, device):
    from transformers import Trainer, TrainingArguments

    rows = [{"input_ids": row, "labels": row} for row in torch.randint(WORDS, (8, 256))]
    model, arguments = language_model(is_switched, device), _arguments(TrainingArguments, device)
    return _step_of_trainer(Trainer(model, arguments, train_dataset=rows))


def trl(is_switched, device):
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import datasets
    import tokenizers
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    words = tokenizers.models.WordLevel({"pad": 0, "end": 1}, unk_token="pad")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="pad", eos_token="end"
    )
    rows = datasets.Dataset.from_dict({"input_ids": torch.randint(WORDS, (8, 256)).tolist()})
    model, arguments = language_model(is_switched, device), _arguments(SFTConfig, device)
    return _step_of_trainer(
        SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
    )


class HandWritten(nn.Module):
    def __init__(self, is_switched):
        super().__init__()
        layer = functools.partial(nn.TransformerEncoderLayer, 256, 4, 1024, 0.0, batch_first=True)
        self.embed, self.head = nn.Embedding(WORDS, 256), nn.Linear(256, WORDS)
        self.layers, self.is_switched = nn.ModuleList(layer() for _ in range(8)), is_switched

    def forward(self, text):
        h = self.embed(text)
        for layer in self.layers:
            h = checkpoint(layer, h, use_reentrant=False) if self.is_switched else layer(h)
        return self.head(h)


def own_loop(is_switched, device):
    model, text = HandWritten(is_switched).to(device), torch.randint(WORDS, (8, 256), device=device)
    return step_of(
        model, lambda: functional.cross_entropy(model(text).flatten(0, 1), text.flatten())
    )


def preference(is_switched, device):
    model, reference = language_model(is_switched, device), language_model(False, device).eval()
    text = torch.randint(WORDS, (8, 257), device=device)

    def scores(net):
        logits = net(text[:, :-1], use_cache=False).logits
        return logits.log_softmax(-1).gather(-1, text[:, 1:, None]).sum((1, 2))

    def loss():
        with torch.no_grad():
            before = scores(reference)
        gains = scores(model) - before
        return -functional.logsigmoid(0.1 * (gains[::2] - gains[1::2])).mean()

    return step_of(model, loss)


def distillation(is_switched, device):
    model, teacher = language_model(is_switched, device), language_model(False, device).eval()
    text = torch.randint(WORDS, (8, 256), device=device)

    def loss():
        with torch.no_grad():
            wanted = teacher(text, use_cache=False).logits.softmax(-1)
        return functional.kl_div(model(text).logits.log_softmax(-1), wanted, reduction="batchmean")

    return step_of(model, loss)


def long_context(is_switched, device, length=4096, words=256, layers=4):
    model = language_model(is_switched, device, words, layers)
    text = torch.randint(words, (1, length), device=device)
    return step_of(model, lambda: model(text, labels=text).loss)


def diffusion(is_switched, device):
    from diffusers import UNet2DConditionModel

    sizes = {"block_out_channels": (32, 64, 128, 128), "cross_attention_dim": 64}
    model = UNet2DConditionModel(sample_size=32, attention_head_dim=2, **sizes).train().to(device)
    if is_switched:
        model.enable_gradient_checkpointing()
    noise, text = torch.randn(8, 4, 32, 32, device=device), torch.randn(8, 16, 64, device=device)
    return step_of(model, lambda: functional.mse_loss(model(noise, 10, text).sample, noise))


def vision(is_switched, device):
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 192, "intermediate_size": 768, "num_attention_heads": 3}
    model = ViTForImageClassification(ViTConfig(num_labels=100, **sizes)).train().to(device)
    model = with_switch(model) if is_switched else model
    images, labels = torch.randn(8, 3, 224, 224, device=device), torch.arange(8, device=device)
    return step_of(model, lambda: model(images, labels=labels).loss)


JOBS = {
    "Trainer": trainer,
    "A hand-written loop": own_loop,
    "A preference loss": preference,
    "Distillation": distillation,
    "Long context": long_context,
    "Diffusion": diffusion,
    "Vision": vision,
    "TRL's SFTTrainer": trl,
}


def steps_of(job, device):
    steps = {way: job(way == SWITCH, device) for way in (PLAIN, SWITCH, FIT)}
    return {**steps, FIT: fitting()(steps[FIT])}


def second_peak(step, device):
    step()
    return tensor_memory(step, device)[0] / 2**20


def table(options):
    yield "Job", f"Peak: {PLAIN}", SWITCH, FIT, "Peak against the switch", "Time against the switch"
    for title, job in JOBS.items():
        steps = steps_of(job, options.device)
        peaks = {way: second_peak(step, options.device) for way, step in steps.items()}
        del steps[PLAIN]
        times = interleaved_times(steps, options.rounds, options.device)
        ratios = peaks[FIT] / peaks[SWITCH], median_ratio(times[FIT], times[SWITCH])
        yield title, *(f"{p:,.0f} MiB" for p in peaks.values()), *(f"{r:.2f}" for r in ratios)


def length_table(options):
    yield "Tokens", PLAIN, SWITCH, FIT
    peaks = {}
    for length in (512, 1024, 2048, 4096, 8192):
        job = functools.partial(long_context, length=length, words=WORDS, layers=8)
        steps = steps_of(job, options.device)
        peaks[length] = {way: second_peak(step, options.device) for way, step in steps.items()}
        yield f"{length:,}", *(f"{peak:,.0f} MiB" for peak in peaks[length].values())
    if options.plots:
        draw(peaks, options.plots / "length.png")


def draw(peaks, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    labels = {PLAIN: PLAIN, SWITCH: "torch's checkpoint", FIT: "safecheckpoint run --fit"}
    for (way, label), marker in zip(labels.items(), "s^o", strict=True):
        axes.plot(list(peaks), [each[way] for each in peaks.values()], marker=marker, label=label)
    axes.set(xlabel="tokens in the sequence", ylabel="peak of a step's tensors, MiB")
    axes.set(title="A Llama of 8 layers, width 256 and 16,000 words", xlim=0, ylim=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
