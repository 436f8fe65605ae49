"""Models of transformers run with nothing left to torch, and give eager's values and tokens."""

import copy
from itertools import product

import pytest
import torch
import transformers

import opreg

PROMPT = "The capital of France is"


@pytest.fixture(autouse=True)
def _whole_models():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad(), opreg.options(fallback="error"):
        yield


def compiled(model):
    fast = copy.copy(model)
    fast.forward = torch.compile(model.forward, backend="opreg", fullgraph=True)
    return fast


def tokens_of(name, text):
    return dict(transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt"))


def gpt2():
    name = "distilbert/distilgpt2"
    return transformers.AutoModelForCausalLM.from_pretrained(name), tokens_of(name, PROMPT)


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2, "vocab_size": 300}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.2)
    ids = torch.randint(3, 300, (2, 6))
    mask = (torch.arange(6) >= torch.tensor([[0], [2]])).long()
    return transformers.LlamaForCausalLM(config), {
        "input_ids": ids,
        "attention_mask": mask,
    }


def t5():
    name, text = "google-t5/t5-small", "translate English to German: The house is small."
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(name), tokens_of(name, text)


def whisper():
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    return model, {"input_features": torch.randn(1, 80, 3000)}


@pytest.mark.parametrize("make", [gpt2, llama, t5, whisper])
def test_a_pass(make):
    model, inputs = make()
    if model.eval().config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(1000, (1, 4))
    want = model(**inputs, use_cache=False).logits
    with opreg.trace() as trace:
        got = compiled(model)(**inputs, use_cache=False).logits
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4 * want.abs().max())
    attention = "packed_attention" if make is gpt2 else "attention"
    assert attention in {call.op for call in trace.calls}


@pytest.mark.parametrize(
    ("make", "cache"),
    [*product([gpt2, llama], ["static", "dynamic"]), (t5, None), (whisper, None)],
)
def test_greedy_decoding(make, cache):
    model, inputs = make()
    inputs |= {"max_new_tokens": 12, "do_sample": False, "disable_compile": True}
    want = model.eval().generate(**inputs, cache_implementation=cache)
    with opreg.trace() as trace:
        got = compiled(model).generate(**inputs, cache_implementation=cache)
    assert got.tolist() == want.tolist()
    assert ("update_slice" in {call.op for call in trace.calls}) == (cache == "static")
