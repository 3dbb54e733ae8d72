"""Under fit, a transformers model does without a KV cache that nobody asked for."""

import pytest
import torch
import transformers
from fit.one_pass import compare

import safecheckpoint

SIZES = {"vocab_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16}
IDS = torch.arange(24).view(2, 12)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=24, **SIZES))


def gpt2():
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **SIZES)
    return transformers.GPT2LMHeadModel(config)


def t5():
    config = transformers.T5Config(d_ff=24, d_kv=8, decoder_start_token_id=0, **SIZES)
    return transformers.T5ForConditionalGeneration(config)


def gradients(model, loss):
    loss.backward()
    return [each.grad for each in model.parameters() if each.grad is not None]


@pytest.mark.parametrize("make", [llama, gpt2, t5])
def test_a_cache_that_was_not_asked_for_refuses_to_be_read(make):
    caches = []

    def program():
        model = make().train()
        output = model(input_ids=IDS, labels=IDS, output_hidden_states=True)
        caches.append(output.past_key_values)
        return gradients(model, output.loss), len(output.to_tuple())

    outcome = compare(program)
    assert outcome.recomputes >= 2 and "did without the KV cache" in outcome.said
    assert caches[0].get_seq_length() == 12 and "use_cache=True" in repr(caches[1])
    for read in (len, list, lambda cache: cache.get_seq_length()):
        with pytest.raises(safecheckpoint.CheckpointError, match="pass use_cache=True"):
            read(caches[1])


def test_a_layer_that_would_read_its_own_keys_is_refused():
    model = llama()
    model.model.layers[1] = model.model.layers[0]
    with safecheckpoint.fit(), pytest.raises(safecheckpoint.CheckpointError, match="runs twice"):
        model(IDS)


def test_packed_positions_are_treated_as_with_a_cache():
    """With use_cache=False the library would mask the two sequences from each other."""

    def program():
        model, positions = llama(), torch.arange(6).repeat(2, 2)
        return gradients(model, model(IDS, position_ids=positions, labels=IDS).loss)

    assert compare(program).recomputes == 2


def test_a_cache_that_was_asked_for_is_filled():
    def program():
        model = llama()
        cache = model(IDS, use_cache=True).past_key_values
        return gradients(model, model(IDS, past_key_values=cache, labels=IDS).loss)

    outcome = compare(program)
    assert outcome.recomputes == 4 and "left a KV cache of" in outcome.said


def test_without_gradients_the_cache_is_filled():
    def program():
        model = llama()
        model(IDS, labels=IDS).loss.backward()
        with torch.no_grad():
            return model(IDS).past_key_values.layers[1].keys

    assert compare(program).recomputes == 2
