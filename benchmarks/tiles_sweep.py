"""Try ``--fit`` and its tiles on every causal language model of transformers, made small.

Each model runs in a process of its own, with limits on time and memory. One that cannot train in
its small form without safecheckpoint is counted apart.

    python -m benchmarks.tiles_sweep [MODEL_TYPE ...]
"""

import argparse
import collections
import contextlib
import io
import multiprocessing
import resource
import sys
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import safecheckpoint
from safecheckpoint._apply import fit
from safecheckpoint._tiles import LOGITS, MLP

VOCABULARY, SECONDS, MOST_PARAMETERS, MOST_BYTES = 1000, 90, 60e6, 6 * 2**30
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
    1: "n_group topk_group",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}


def shrunk(config, spared):
    """The arguments for a small form of ``config``, but for the sizes in ``spared``."""
    changes = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = {"model_type": value.model_type, **shrunk(value, spared)}
        elif name in SIZES and name not in spared and isinstance(value, int):
            changes[name] = SIZES[name]
        elif name.endswith("token_id") and isinstance(value, int) and value >= VOCABULARY:
            changes[name] = 0
        elif name == "is_decoder":
            changes[name] = True
    return changes


def step(model, tokens):
    torch.manual_seed(0)
    model.zero_grad()
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return loss.detach(), torch.cat(gradients)


def small_model(kind, tokens):
    """With its plain results. Some models need their own head size, or their own depth."""
    default = transformers.AutoConfig.for_model(kind)
    depths = SMALL[2].split()
    for spared in ((), ("head_dim",), depths, ("head_dim", *depths)):
        try:
            config = type(default)(**shrunk(default, spared))
            with torch.device("meta"):
                size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
            if size > MOST_PARAMETERS:
                raise MemoryError(f"{size:,} parameters")
            model = transformers.AutoModelForCausalLM.from_config(config).float().train()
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


def judge(kind, send):
    torch.manual_seed(0)
    tokens = torch.randint(3, 200, (64, 16))  # An MLP needs so many to be tiled.
    try:
        model, loss, gradient = small_model(kind, tokens)
    except Exception as error:
        return UNTESTED, first_line(error)
    send((FAILED, "it crashed or took too long"))
    try:
        fit.install(contextlib.ExitStack())
        with safecheckpoint.report() as seen, contextlib.redirect_stderr(io.StringIO()):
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
    return f"right; logits {logits}, MLP {mlp}", "; ".join([f"{error:.0e}", *reasons])


def child(kind, pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    pipe.send(judge(kind, pipe.send))


def outcome_of(kind):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=child, args=(kind, theirs))
    process.start()
    process.join(SECONDS)
    process.kill()
    process.join()
    outcome = UNTESTED, "it crashed or took too long"
    while ours.poll():
        outcome = ours.recv()
    return outcome


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tiles_sweep", description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE", help="by default, all")
    kinds = parser.parse_args().kinds or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if unknown := set(kinds) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error(f"not a causal model of transformers: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    # Each child then starts with the slow imports done.
    _ = transformers.LlamaForCausalLM, transformers.AutoModelForCausalLM, safecheckpoint.apply
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    counts = collections.Counter()
    for kind in kinds:
        verdict, detail = outcome_of(kind)
        counts[verdict] += 1
        print(f"{kind:28}{verdict:44}{detail}", flush=True)
    print(*(f"{count} {verdict}" for verdict, count in counts.most_common()), sep="\n")
    return 1 if counts.keys() & {FAILED, WRONG} else 0


if __name__ == "__main__":
    sys.exit(main())
