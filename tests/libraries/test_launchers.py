"""Lightning, and the launchers that start Python again."""

import textwrap

import lightning
import pytest
import torch
from helpers import assert_same, free_port, mlp, python
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False,
         "enable_model_summary": False, "accelerator": "cpu"}  # fmt: skip


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_lightning(reentrant, precision, patched):
    def program(ckpt):
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = mlp(dropout=0.2).append(torch.nn.BatchNorm1d(8))

            def body(self, batch):
                return self.net(batch).sin()

            def training_step(self, batch):
                loss = ckpt(self.body, batch, use_reentrant=reentrant).square().mean()
                self.log("loss", loss)
                return loss

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        model, data = Model(), DataLoader(torch.randn(24, 8), batch_size=6)
        lightning.Trainer(max_epochs=2, precision=precision, **QUIET).fit(model, data)
        return model

    assert_same(program, checkpoint)


STEP = """
    import os, torch
    from torch.utils.checkpoint import checkpoint
    def step(norm, batch):
        return checkpoint(norm, batch, use_reentrant=False).square().sum()
    def say(norm):
        rank = os.environ.get("LOCAL_RANK", 0)
        print(f"rank {rank}: {int(norm.num_batches_tracked)};", flush=True)
"""


def assert_both_ranks_patched(tmp_path, body, *launcher):
    script = tmp_path / "train.py"
    script.write_text(textwrap.dedent(STEP) + textwrap.dedent(body))
    loopback = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    done = python("-m", "safecheckpoint", "run", *launcher, script, cwd=tmp_path, env=loopback)
    assert "rank 0: 1;" in done.stdout and "rank 1: 1;" in done.stdout


@pytest.mark.slow
def test_lightnings_relaunch(tmp_path):
    body = f"""
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.norm = torch.nn.BatchNorm1d(2)
            def training_step(self, batch):
                return step(self.norm, batch)
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        model = Model()
        trainer = lightning.Trainer(max_steps=1, devices=2, strategy="ddp", **{QUIET})
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(8, 2), batch_size=4))
        say(model.norm)
    """
    assert_both_ranks_patched(tmp_path, body)


@pytest.mark.slow
def test_accelerate_launch(tmp_path):
    body = """
        norm = torch.nn.BatchNorm1d(2)
        step(norm, torch.randn(4, 2)).backward()
        say(norm)
    """
    # --multi_gpu selects the launcher that starts several processes. The script uses no GPU.
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    address = ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    assert_both_ranks_patched(tmp_path, body, *launcher, *address)


@pytest.mark.slow
def test_accelerates_fsdp2_helper():
    done = python("-m", "ranks", "accelerate_helper", timeout=240)
    assert done.stdout.count("accelerate_helper: ok") == 2
