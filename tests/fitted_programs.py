"""Ordinary training programs that know nothing of safecheckpoint, for ``run --fit``.

    python fitted_programs.py FOLDER NAME...

Each saves its models' ``state_dict`` in the folder, and how often a first layer of a block ran.
"""

import copy
import io
import itertools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import nn
from torch.distributed import fsdp
from torch.nn import functional

WORDS, WIDTH, STEPS = 50, 16, 3
LENGTH = 48  # With fewer tokens, deferring the logits would not lower the peak.
# It counts where --fit cannot see. A write to a list would be undone, and show no recompute.
count_a_run = itertools.count().__next__


def counting_hook(*_):
    count_a_run()


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, h):
        return functional.rms_norm(h, [h.shape[-1]], self.weight)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Norm(), Norm()
        self.up, self.down = nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)

    def forward(self, h):
        if not torch.compiler.is_compiling():
            count_a_run()
        inner = functional.dropout(self.up(self.first(h)).tanh(), 0.1, self.training)
        return h + self.second(self.down(inner))


class Language(nn.Module):
    def __init__(self, is_checkpointed=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.is_checkpointed = is_checkpointed

    def forward(self, tokens):
        h = self.embed(tokens)
        for block in self.blocks:
            if self.is_checkpointed:
                h = torch.utils.checkpoint.checkpoint(block, h, use_reentrant=False)
            else:
                h = block(h)
        return self.head(h)


def loss_of(logits, tokens):
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def train(model, forward=None):
    optimizer, correct = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9), 0
    for tokens in torch.randint(WORDS, (STEPS, 4, LENGTH)):
        optimizer.zero_grad()
        logits = (model if forward is None else forward)(tokens)
        loss_of(logits, tokens).backward()
        optimizer.step()
        correct += logits.softmax(-1).detach().square().sum()
    return {**model.state_dict(), "correct": correct}


def by_hand():
    """It goes on after it has pickled, copied and scripted its model."""
    model = Language()
    train(model)
    torch.save(model, whole := io.BytesIO())
    assert b"safecheckpoint" not in whole.getvalue()
    assert vars(copy.deepcopy(model).head).keys() == vars(nn.Linear(1, 1)).keys()
    if hasattr(torch.jit, "script"):
        scripted = torch.jit.script(nn.Sequential(model.head, nn.Tanh()))
        assert scripted(torch.ones(WIDTH)).shape == (WORDS,)
        parts = [torch.jit.script(Norm()) for _ in range(2)]
        mixed = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), part) for part in parts))
        for _ in range(STEPS):
            mixed(torch.ones(4, WIDTH)).sum().backward()
    return train(model)


def never_calls_the_model():
    model = Language()
    return train(model, model.forward)


def checkpoints_itself():
    return train(Language(is_checkpointed=True))


def compiled():
    model = Language()
    return train(model, torch.compile(model, backend="aot_eager"))


def gan():
    generator = nn.Sequential(
        nn.Linear(4, WIDTH), Block(), Block(), nn.Linear(WIDTH, 32), nn.Tanh()
    )
    critic = nn.Sequential(nn.Linear(32, WIDTH), nn.BatchNorm1d(WIDTH), Block(), Block())
    flat = nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))
    nets = nn.ModuleDict({"generator": generator, "critic": critic, "flat": flat})
    making = torch.optim.Adam(generator.parameters())
    judging = torch.optim.Adam([*critic.parameters(), *flat.parameters()])
    for real in torch.randn(STEPS, 6, 32):
        fake = generator(torch.randn(6, 4))
        judging.zero_grad()
        (flat(critic(fake.detach())) - flat(critic(real))).mean().backward()
        judging.step()
        making.zero_grad()
        (-flat(critic(fake))).mean().backward()
        making.step()
    return nets.state_dict()


def lightning():
    import lightning as pl

    class Task(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Language()

        def training_step(self, tokens):
            logits = self.model(tokens)
            return {"loss": loss_of(logits, tokens), "logits": logits}

        def on_train_batch_end(self, outputs, *_):
            self.mean = outputs["logits"].detach().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    loader = torch.utils.data.DataLoader(torch.randint(WORDS, (4 * STEPS, LENGTH)), batch_size=4)
    pl.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(task := Task(), loader)
    return {**task.state_dict(), "mean": task.mean}


def trainer(is_checkpointed=False):
    import peft
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_hidden_layers=2, **sizes)
    base = transformers.LlamaForCausalLM(config)
    for layer in base.model.layers:
        layer.input_layernorm.register_forward_hook(counting_hook)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))
    rows = torch.randint(WORDS, (4 * STEPS, LENGTH))
    data = [{"input_ids": row, "labels": row} for row in rows]
    options = transformers.TrainingArguments(
        Path(sys.argv[1], "trainer"),
        per_device_train_batch_size=4,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.5,
        activation_checkpointing=is_checkpointed,
        use_cpu=True,
        report_to=[],
    )
    transformers.Trainer(model, options, train_dataset=data).train()
    return model.state_dict()


def trainer_with_its_switch():
    return trainer(is_checkpointed=True)


def ddp():
    return train(nn.parallel.DistributedDataParallel(Language()))


def fsdp1(policy=None, **options):
    cpu = torch.device("cpu")
    model = fsdp.FullyShardedDataParallel(
        Language(), None, None, None, policy, device_id=cpu, **options
    )
    model.state_dict = lambda: {name: each.detach() for name, each in model.named_parameters()}
    return train(model)


def fsdp1_by_block():
    return fsdp1(fsdp.wrap.ModuleWrapPolicy([Block]), use_orig_params=True)


def fsdp2():
    model = Language()
    for part in (*model.blocks, model):
        fsdp.fully_shard(part, mesh=dist.init_device_mesh("cpu", (2,)))
    return {key: getattr(value, "to_local", value.detach)() for key, value in train(model).items()}


if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    rank = dist.get_rank() if dist.is_initialized() else 0
    for name in names:
        torch.manual_seed(rank)
        first = count_a_run() + 1
        torch.save((globals()[name](), count_a_run() - first), Path(folder, f"{name}.{rank}.pt"))
    if dist.is_initialized():
        dist.destroy_process_group()
