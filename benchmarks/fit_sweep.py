"""Try ``--fit`` on the language models of transformers, made small, and on some of diffusers.

Each model runs in a process of its own, with limits on time and memory. One that cannot train in
its small form without safecheckpoint is counted apart.

    python -m benchmarks.fit_sweep [--family FAMILY] [MODEL_TYPE ...]
"""

import argparse
import collections
import contextlib
import importlib
import io
import multiprocessing
import re
import resource
import sys
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

import safecheckpoint
from safecheckpoint._tiles import LOGITS, MLP

VOCABULARY, SECONDS, MOST_PARAMETERS, MOST_BYTES = 1000, 200, 60e6, 6 * 2**30
UNTESTED, FAILED, WRONG = "does not run small", "FAILED", "WRONG"
SMALL = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd emb_dim embed_dim embedding_size word_embed_proj_dim",
    256: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_ff dff "
    "ffn_hidden_size",
    32: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size",
    16: "head_dim kv_lora_rank q_lora_rank rotary_dim mamba_chunk_size chunk_size",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_experts_per_tok",
    1: "n_group topk_group n_input_layers",
    0: "n_output_layers",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}


FAMILIES = {
    "causal": ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "encoder": ("AutoModelForMaskedLM", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": (
        "AutoModelForSeq2SeqLM",
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    ),
}
_UNET = {"block_out_channels": (32, 32, 32, 32), "attention_head_dim": 8}
_HEADS = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 8, "in_channels": 4}
_STAGES = {
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
}
# Each with its arguments, and the shapes of what its forward takes beside the image and the time.
DIFFUSERS = {
    "UNet2DModel": ({**_UNET, "in_channels": 4}, {}),
    "UNet2DConditionModel": (
        {**_UNET, "cross_attention_dim": 16},
        {"encoder_hidden_states": (2, 5, 16)},
    ),
    "DiTTransformer2DModel": ({**_HEADS, "sample_size": 16}, {"class_labels": None}),
    "SD3Transformer2DModel": (
        {**_HEADS, "joint_attention_dim": 16, "caption_projection_dim": 16}
        | {"pooled_projection_dim": 8},
        {"encoder_hidden_states": (2, 5, 16), "pooled_projections": (2, 8)},
    ),
    "AutoencoderKL": ({**_STAGES, "block_out_channels": (32, 32), "in_channels": 4}, None),
}


def shrunk(config, spared, family):
    """The arguments for a small form of ``config``, but for the sizes in ``spared``."""
    changes = {"decoder_start_token_id": 0} if family == "seq2seq" else {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = {"model_type": value.model_type, **shrunk(value, spared, family)}
        elif name in SIZES and name not in spared and isinstance(value, int):
            changes[name] = SIZES[name]
        elif name.endswith("token_id") and isinstance(value, int) and value >= VOCABULARY:
            changes[name] = 0
        elif name == "is_decoder" and family == "causal":
            changes[name] = True
    return changes


def diffusion_loss(model):
    image, shapes = torch.randn(2, 4, 16, 16), DIFFUSERS[type(model).__name__][1]
    if shapes is None:
        return model(image, sample_posterior=True).sample.square().mean()
    others = {k: torch.arange(2) if v is None else torch.randn(v) for k, v in shapes.items()}
    return model(image, timestep=torch.arange(2), **others).sample.square().mean()


def step(model, tokens):
    """It leaves the KV cache at its default."""
    torch.manual_seed(0)
    model.zero_grad()
    is_language = isinstance(model, transformers.PreTrainedModel)
    loss = model(input_ids=tokens, labels=tokens).loss if is_language else diffusion_loss(model)
    loss.backward()
    gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return loss.detach(), torch.cat(gradients)


def small_model(family, kind, tokens):
    """With its plain results. Some models need their own head size, or their own depth."""
    if family == "diffusers":
        model = getattr(importlib.import_module("diffusers"), kind)(**DIFFUSERS[kind][0]).train()
        return model, *step(model, tokens)
    default = transformers.AutoConfig.for_model(kind)
    build = getattr(transformers, FAMILIES[family][0]).from_config
    depths = SMALL[2].split()
    for spared in ((), ("head_dim",), depths, ("head_dim", *depths)):
        try:
            config = type(default)(**shrunk(default, spared, family))
            with torch.device("meta"):
                size = build(config).num_parameters()
            if size > MOST_PARAMETERS:
                raise MemoryError(f"{size:,} parameters")
            model = build(config).float().train()
            step(model, tokens)  # Some models set themselves up in their first step.
            loss, gradient = step(model, tokens)
            if gradient.isfinite().all():
                return model, loss, gradient
            raise ArithmeticError("its gradient is not finite")
        except Exception as error:
            problem = error
    raise problem


def first_line(error):
    return f"{type(error).__name__}: {error}".splitlines()[0][:160]


def judge(family, kind, send):
    torch.manual_seed(0)
    tokens = torch.randint(3, 200, (64, 16))  # An MLP needs so many to be tiled.
    try:
        model, loss, gradient = small_model(family, kind, tokens)
    except Exception as error:
        return UNTESTED, first_line(error)
    send((FAILED, "it crashed or took too long"))
    try:
        safecheckpoint.fit()
        with safecheckpoint.report() as seen, contextlib.redirect_stderr(io.StringIO()) as said:
            our_loss, ours = step(model, tokens)
    except Exception as error:
        return FAILED, first_line(error)
    error = float((ours - gradient).norm() / gradient.norm())
    if not (error < 1e-4 and torch.allclose(our_loss, loss)):
        return WRONG, f"the gradient is off by {error:.1e}"
    engines = {row["engine"]: row["reason"] for row in seen.rows}
    logits, mlp = (
        "real" if each.real in engines else "tiled" if each.tiled in engines else "not found"
        for each in (LOGITS, MLP)
    )
    reasons = [engines[each.real] for each in (LOGITS, MLP) if each.real in engines]
    reasons += re.findall(r"did not checkpoint.*|left a KV cache", said.getvalue())
    blocks = "recomputed" if any(row["recomputed"] for row in seen.rows) else "not recomputed"
    return f"right; {blocks}, logits {logits}, MLP {mlp}", "; ".join([f"{error:.0e}", *reasons])


def child(family, kind, pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    pipe.send(judge(family, kind, pipe.send))


def outcome_of(family, kind):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=child, args=(family, kind, theirs))
    process.start()
    process.join(SECONDS)
    process.kill()
    process.join()
    outcome = UNTESTED, "it crashed or took too long"
    while ours.poll():
        outcome = ours.recv()
    return outcome


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit_sweep", description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE", help="by default, all")
    parser.add_argument("--family", choices=[*FAMILIES, "diffusers"], default="causal")
    options = parser.parse_args()
    known = DIFFUSERS if options.family == "diffusers" else FAMILIES[options.family][1]
    kinds = options.kinds or list(known)
    if unknown := set(kinds) - set(known):
        parser.error(f"not in the family {options.family}: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    # Each child then starts with the slow imports done.
    _ = transformers.LlamaForCausalLM, transformers.AutoModelForCausalLM, safecheckpoint.fit
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    counts = collections.Counter()
    for kind in kinds:
        verdict, detail = outcome_of(options.family, kind)
        counts[verdict] += 1
        print(f"{kind:28}{verdict:58}{detail}", flush=True)
    print(*(f"{count} {verdict}" for verdict, count in counts.most_common()), sep="\n")
    return 1 if counts.keys() & {FAILED, WRONG} else 0


if __name__ == "__main__":
    sys.exit(main())
