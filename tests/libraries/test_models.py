"""transformers, peft and diffusers: equal to checkpointing off, bit for bit, while recomputing."""

import contextlib
import gc

import diffusers
import peft
import pytest
import torch
import transformers as tf
from helpers import Storages, assert_same, plain, python_calls
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.attention import SDPBackend, sdpa_kernel

import safecheckpoint

pytestmark = pytest.mark.usefixtures("patched")
both_kinds = pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def gpt2():
    return tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=4))


def llama():
    return tf.LlamaForCausalLM(tf.LlamaConfig(**SMALL, attention_dropout=0.1))


def mixtral():
    experts = {"num_local_experts": 4, "router_jitter_noise": 0.1, "output_router_logits": True}
    return tf.MixtralForCausalLM(tf.MixtralConfig(**SMALL, **experts, num_key_value_heads=2))


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    return tf.T5ForConditionalGeneration(
        tf.T5Config(vocab_size=64, decoder_start_token_id=0, **sizes)
    )


def conformer():
    convolutions = {"conv_dim": (16, 16), "conv_stride": (4, 2), "conv_kernel": (8, 3)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    config = tf.Wav2Vec2ConformerConfig(**SMALL, **convolutions, **positions, layerdrop=0.0)
    return tf.Wav2Vec2ConformerForCTC(config)


def prepare(model, ckpt, reentrant):
    if ckpt is not plain:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model.train()


def tokens():
    return torch.randint(1, 64, (2, 12))


def loss_of(model, **options):
    labels = tokens()
    if "Wav2Vec2" in type(model).__name__:
        return model(torch.randn(2, 800), labels=labels).loss
    return model(labels, labels=labels, **{"use_cache": False, **options}).loss


@both_kinds
@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("make", [gpt2, llama, mixtral, t5, conformer])
def test_training(make, autocast, reentrant):
    def program(ckpt):
        model, losses = prepare(make(), ckpt, reentrant), []
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=autocast):
                losses.append(loss_of(model))
            losses[-1].backward()
            optimizer.step()
        return losses, model

    assert_same(program)


@both_kinds
def test_functional_call(reentrant):
    def program(ckpt):
        model, batch = prepare(llama(), ckpt, reentrant), tokens()
        weights = {name: p * 1.1 for name, p in model.named_parameters()}
        options = {"labels": batch, "use_cache": False}
        torch.func.functional_call(model, weights, (batch,), options).loss.backward()
        return model

    assert_same(program)


@both_kinds
def test_eval_between_the_passes_and_an_attention_backend_around_the_forward(reentrant):
    def program(ckpt):
        model = prepare(gpt2(), ckpt, reentrant)
        for block in model.transformer.h:
            block.attn.attn_dropout.p = 0.0  # or there is only one backend to choose from
        with sdpa_kernel(SDPBackend.MATH):
            loss = loss_of(model)
        model.eval()
        loss.backward()
        return model

    assert_same(program)


def test_a_prefilled_kv_cache():
    """Through a wrapper: transformers' own switch takes the cache away from each layer."""

    def program(ckpt):
        model = llama()
        with torch.no_grad():
            cache = model(tokens(), use_cache=True).past_key_values
        if ckpt is not plain:
            layers = model.model.layers
            for index, layer in enumerate(layers):
                layers[index] = checkpoint_wrapper(layer)
        loss_of(model.train(), past_key_values=cache).backward()
        assert cache.get_seq_length() == 24
        return [p.grad for p in model.parameters()], [(c.keys, c.values) for c in cache.layers]

    assert_same(program)


@pytest.mark.parametrize("with_backward", [True, False])
def test_router_logits_do_not_pile_up(with_backward, no_gc):
    model, storages = prepare(mixtral(), None, False), Storages()

    def watch(module, args):
        storages.watch(args[0])

    model.model.layers[1].register_forward_pre_hook(watch)
    for _ in range(20):
        loss = loss_of(model)
        if with_backward:
            loss.backward()
    del loss
    gc.collect()  # transformers makes cycles of its own; ours the collector could not free
    assert len(storages) >= 20 and storages.alive() == 0


def with_adapters(ckpt, reentrant):
    def config():
        targets = ["q_proj", "down_proj"]
        return peft.LoraConfig(
            r=4, target_modules=targets, lora_dropout=0.1, init_lora_weights=False
        )

    model = peft.get_peft_model(prepare(llama(), ckpt, reentrant), config(), adapter_name="a")
    model.add_adapter("b", config())
    return model.train()


@both_kinds
@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "bf16"])
def test_two_adapters_with_summed_losses(autocast, reentrant):
    def program(ckpt):
        model, total = with_adapters(ckpt, reentrant), 0
        for adapter in "ab":
            model.set_adapter(adapter)
            with torch.autocast("cpu", enabled=autocast):
                total = total + loss_of(model)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("lora" in name)
        total.backward()
        assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
        return model

    assert_same(program)


@pytest.mark.parametrize("has_lora", [False, True])
def test_a_llama_step_makes_no_more_python_calls_than_on_torch(has_lora):
    """With LoRA it made 3.5 times as many, and a GPU waits for those."""
    model = prepare(llama(), safecheckpoint.checkpoint, reentrant=False)
    if has_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))

    def calls():
        return min(python_calls(lambda: loss_of(model).backward()) for _ in range(3))

    ours = calls()
    safecheckpoint.unpatch()
    assert ours <= calls()


def test_lora_on_the_experts_of_a_mixture():
    """peft parametrizes the experts' weights in each forward, which moves their versions."""

    def program(ckpt):
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        model = tf.Qwen3MoeForCausalLM(tf.Qwen3MoeConfig(**SMALL, **experts, num_key_value_heads=4))
        targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        config = peft.LoraConfig(
            r=2, target_modules=[], target_parameters=targets, init_lora_weights=False
        )
        model = peft.get_peft_model(prepare(model, ckpt, False), config).train()
        for _ in range(3):
            loss_of(model).backward()
        return model

    [row] = assert_same(program).rows
    assert row["recomputed"] == row["calls"]


@both_kinds
@pytest.mark.parametrize("backward_inside", [False, True])
def test_disable_adapter_between_the_passes(backward_inside, reentrant):
    def program(ckpt):
        model = with_adapters(ckpt, reentrant)
        model.get_input_embeddings().requires_grad_()
        loss = loss_of(model)
        with contextlib.ExitStack() as stack:
            stack.enter_context(model.disable_adapter())
            loss = loss + loss_of(model)
            if not backward_inside:
                stack.close()
            loss.backward()
        return model

    assert_same(program)


@both_kinds
@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "bf16"])
def test_a_unet_with_a_scaled_lora(autocast, reentrant):
    def program(ckpt):
        unet = diffusers.UNet2DConditionModel(
            sample_size=8,
            block_out_channels=(16, 16),
            layers_per_block=1,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=16,
            attention_head_dim=4,
            norm_num_groups=4,
        )
        targets = ["to_q", "to_v", "conv1"]
        unet.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
        if ckpt is not plain:
            unet.enable_gradient_checkpointing(
                lambda module, *args: torch.utils.checkpoint.checkpoint(
                    module.__call__, *args, use_reentrant=reentrant
                )
            )
        with torch.autocast("cpu", enabled=autocast):
            inputs = torch.randn(2, 4, 8, 8), 3, torch.randn(2, 5, 16)
            out = unet.train()(*inputs, cross_attention_kwargs={"scale": 0.5}).sample
        out.float().square().mean().backward()
        return unet

    assert_same(program)


@both_kinds
def test_the_trainer(reentrant, tmp_path):
    def program(ckpt):
        model = gpt2()
        data = [{"input_ids": row, "labels": row} for _ in range(6) for row in tokens()]
        arguments = tf.TrainingArguments(
            tmp_path,
            max_steps=3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=ckpt is not plain,
            gradient_checkpointing_kwargs={"use_reentrant": reentrant},
            use_cpu=True,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
        )
        model.config.use_cache = False
        return tf.Trainer(model, arguments, train_dataset=data).train().training_loss, model

    assert_same(program)
