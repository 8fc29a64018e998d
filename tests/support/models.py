"""Checkpoints with random weights and a tokenizer of single bytes."""

from dataclasses import replace

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from decode_service.kernels.cpu.backend import NumbaKernels
from decode_service.layers.parallel import TensorParallelGroup
from decode_service.models.registry import load_model
from decode_service.runner.model_runner import ModelRunner

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END, TURN, TOKENS = 256, 257, 258
TEMPLATE = (
    "{% for m in messages %}{% if m.name %}{{ raise_exception('no names here') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}<turn>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def runner_of(checkpoint, vocabulary_size, slots, kernels=None, lora=None):
    model = load_model(checkpoint, vocabulary_size, kernels or NumbaKernels(), TensorParallelGroup(), lora=lora)
    model.pool.allocate(slots)
    return ModelRunner(model, TensorParallelGroup(), lora)


def with_states(runner, capacity, saved=6):
    """Allocate the states of a model, if it is recurrent, and return the capacity that its engine needs."""
    capacity = replace(capacity, saved_states=saved * bool(runner.model.pool.states.layers))
    runner.model.pool.states.allocate(capacity.states, capacity.page_table_shape[0])
    return capacity


def byte_tokenizer():
    backend = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<end>", "<turn>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE)


def save_tiny_model(
    folder, family="llama", dtype=torch.bfloat16, tokenizer=None, save_original_format=True, wrapper=None, **overrides
):
    """It has more logits than tokens, and its generation config names another end token than its tokenizer.

    `wrapper` has the settings of a multimodal model around it.
    """
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 2, "max_position_embeddings": 512}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12}
    tokens = {"vocab_size": TOKENS + 30, "bos_token_id": None, "eos_token_id": TURN}
    config = AutoConfig.for_model(family, **sizes | heads | tokens | overrides)
    if wrapper:
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**wrapper, text_config=config))
    else:
        model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():  # Biases and norms start out trivial, and would hide mistakes.
        is_decay = name.endswith("A_log")  # A state should remember many tokens.
        parameter.data.normal_(mean=-4 if is_decay else float(parameter.ndim == 1) / 2, std=0.2)
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "expert_bias")):
            buffer.uniform_(0.5, 1)
    model.to(dtype).save_pretrained(folder, save_original_format=save_original_format)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return folder
