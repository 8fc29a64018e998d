"""Checkpoints as people bring them: each is served rightly, or refused with the cause."""

import base64
import json
import shutil

import numpy as np
import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from decode_service.batch import ForwardBatch, SequenceRows
from decode_service.checkpoint import checkpoint as checkpoints
from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.config import HardwareConfig, ModelOptions
from decode_service.service import sampling_defaults
from decode_service.startup.flag_checks import check_flags
from guiderail_shared.runtime.errors import StartupError
from tests.support.models import END, TOKENS, TURN, runner_of, save_tiny_model

TEXT = "the cat sat, 猫 🍋\n"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture(scope="module", params=["llama", "ministral"])
def either(request, tmp_path_factory):
    """One family that has its own code, and one that transformers computes."""
    return save_tiny_model(tmp_path_factory.mktemp(request.param), request.param, tie_word_embeddings=True)


def find(folder, **options):
    return Checkpoint.find(str(folder), ModelOptions(**options))


def amend(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def with_tensors(source, folder, changes):
    path = shutil.copytree(source, folder / "changed") / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | changes(tensors), path, {"format": "pt"})
    return path.parent


def logits_of(checkpoint, tokens):
    span = SequenceRows(tokens, np.arange(len(tokens), dtype=np.int32), range(len(tokens)))
    return runner_of(checkpoint, TOKENS, 100)(ForwardBatch.pack([span]))


def reference_logits(folder, tokens):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0, :, :TOKENS]


@pytest.fixture
def hub(folder, monkeypatch):
    """Stands in for the hub, where every repository is `folder`. It lists what was asked of it."""
    asked = []

    def download(name, *, revision, allow_patterns, **_):
        asked.append((name, revision, any("safetensors" in pattern for pattern in allow_patterns)))
        return str(folder)

    monkeypatch.setattr(checkpoints, "snapshot_download", download)
    return asked


def compressed(layout, **weights):
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"all": {"weights": weights}}}


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "hf_quant_config.json .* ModelOpt's NVFP4"),
        ("config.json", {"quantization_config": {"quant_algo": "W4A8_AWQ"}}, "config.json .* ModelOpt's W4A8_AWQ"),
        ("quantize_config.json", {"bits": 3}, "quantize_config.json .* GPTQ at 3 bits"),
        ("quantize_config.json", {"bits": 4, "dynamic": {"+:.*": {"bits": 2}}}, "GPTQ at 2 bits"),
        ("quantize_config.json", {"bits": 4, "checkpoint_format": "marlin"}, "GPTQ in the layout marlin"),
        ("quant_config.json", {"w_bit": 4, "version": "GEMV"}, "quant_config.json .* AWQ in the layout gemv"),
        ("config.json", {"quantization_config": {"quant_method": "bitsandbytes"}}, "config.json .* with bitsandbytes,"),
        ("config.json", {"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "FP8 in the format e5m2"),
        (
            "config.json",
            {"compression_config": compressed("nvfp4-pack-quantized", type="float")},
            "tensors' nvfp4-pack",
        ),
        ("config.json", {"quantization_config": compressed("pack-quantized", num_bits=2)}, "tensors' int2"),
        ("config.json", {"quantization_config": compressed("dense") | {"transform_config": {"a": 1}}}, "transforms"),
        ("config.json", {"quantization": {"bits": 4}}, "quantization in config.json .* an unnamed method"),
        ("config.json", {"dtype": "float8_e4m3fn"}, "dtype in config.json .* an unnamed method"),
    ],
)
def test_other_quantization_is_refused_before_the_weights_are_downloaded(name, settings, cause, folder, hub):
    amend(folder / name, **settings)
    with pytest.raises(StartupError, match=cause):
        find("a/model")
    assert hub == [("a/model", None, False)]


def test_the_flag_for_quantization_rounds_a_plain_model_or_must_name_the_method(folder):
    assert find(folder, quantization="int8").quantization == "int8"
    with pytest.raises(StartupError, match="not quantized, so --quantization can be fp8 or int8, but not awq"):
        find(folder, quantization="awq")
    amend(folder / "config.json", quantization_config={"quant_method": "awq", "bits": 4})
    assert find(folder, quantization="awq_marlin").quantization == find(folder).quantization == "awq"
    with pytest.raises(StartupError, match="already quantized with awq, so leave out --quantization fp8"):
        find(folder, quantization="fp8")


def test_a_family_on_transformers_layers_is_not_quantized(folder):
    amend(folder / "config.json", model_type="olmo2")
    with pytest.raises(StartupError, match="quantization with fp8 needs Guiderail's own model code"):
        check_flags(find(folder, quantization="fp8"), HardwareConfig(), frozenset())


def test_a_callers_check_also_comes_before_the_weights_are_downloaded(hub):
    options = ModelOptions(override_generation_config={"top_p": 2})
    with pytest.raises(StartupError, match="top_p cannot be 2"):
        Checkpoint.find("a/model", options, sampling_defaults)
    assert hub == [("a/model", None, False)]


def test_mistrals_own_layout_is_refused_by_name(folder):
    (folder / "config.json").rename(folder / "params.json")
    with pytest.raises(StartupError, match=r"no config\.json; params\.json is not read"):
        find(folder)


def test_a_revision_is_the_models_and_not_another_tokenizers(hub):
    find("a/model", revision="v2", tokenizer="a/tokenizer")
    assert hub == [("a/model", "v2", False), ("a/tokenizer", None, False), ("a/model", "v2", True)]


UP, ATTENTION = "model.layers.1.mlp.up_proj", "model.layers.1.self_attn"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (lambda old: {f"{UP}.weight": old[f"{UP}.weight"].to(torch.float8_e4m3fn)}, "weight is stored as F8_E4M3"),
        (lambda old: {f"{UP}.weight": old[f"{UP}.weight"].to(torch.int8)}, "weight is stored as I8"),
        (lambda old: {f"{UP}.weight": old[f"{UP}.weight"].long()}, "weight is stored as I64"),
        (lambda _: {f"{UP}.weight_scale": torch.ones(1)}, f"holds {UP}.weight_scale,"),
        (lambda _: {f"{UP}.bias": torch.ones(100)}, f"holds {UP}.bias,"),
        (lambda _: {f"{ATTENTION}.{part}_norm.weight": torch.ones(12) for part in "qk"}, "k_norm.weight and 1 more"),
    ],
)
def test_a_tensor_of_another_type_or_of_no_use_is_refused(changes, cause, either, tmp_path):
    with pytest.raises(StartupError, match=cause):
        runner_of(find(with_tensors(either, tmp_path, changes)), TOKENS, 10)


@pytest.mark.parametrize(("family", "tensor"), [("qwen2", "q_proj.bias"), ("qwen3", "q_norm.weight")])
def test_a_checkpoint_that_lacks_a_tensor_of_its_family_is_refused(family, tensor, folder):
    amend(folder / "config.json", model_type=family)
    with pytest.raises(StartupError, match=f"holds model.layers.0.self_attn.{tensor}"):
        runner_of(find(folder), TOKENS, 10)


def test_a_tied_model_may_store_its_head_in_place_of_its_embedding(either, tmp_path):
    path = shutil.copytree(either, tmp_path / "model") / "model.safetensors"
    save_file(
        {name.replace("model.embed_tokens", "lm_head"): one for name, one in load_file(path).items()},
        path,
        {"format": "pt"},
    )
    assert torch.equal(logits_of(find(path.parent), [1, 2, 3]), logits_of(find(either), [1, 2, 3]))


def test_a_copy_of_a_tied_head_old_buffers_and_a_second_set_of_weights_do_no_harm(either, tmp_path):
    def changes(old):
        buffers = {f"model.layers.0.self_attn.rotary_emb.{name}": torch.ones(6) for name in ("inv_freq", "cos_cached")}
        return {"lm_head.weight": old["model.embed_tokens.weight"].clone(), **buffers}

    changed = with_tensors(either, tmp_path, changes)
    save_file({f"{UP}.weight": torch.zeros(100, 48, dtype=torch.int8)}, changed / "model_int8.safetensors")
    torch.testing.assert_close(logits_of(find(changed), [5, 6]), reference_logits(either, [5, 6]), rtol=0, atol=1e-3)


def test_shards_are_found_by_their_index(tiny_model, folder):
    (folder / "model.safetensors").unlink()
    AutoModelForCausalLM.from_pretrained(tiny_model).save_pretrained(folder, max_shard_size="50KB")
    torch.testing.assert_close(logits_of(find(folder), [5, 6]), logits_of(find(tiny_model), [5, 6]))


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
def test_yarn_lengthens_the_context_from_the_file_or_from_a_flag(spelling, either, tmp_path):
    plain, scaled = (shutil.copytree(either, tmp_path / name) for name in ("plain", "scaled"))
    amend(plain / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    amend(scaled / "config.json", rope_parameters=YARN | {"rope_theta": 50.0})
    overridden, tokens = find(plain, hf_overrides={spelling: YARN}), [*range(40)]
    assert [one.context_length for one in (find(plain), find(scaled), overridden)] == [512, 2048, 2048]
    torch.testing.assert_close(logits_of(overridden, tokens), reference_logits(scaled, tokens), rtol=0, atol=1e-3)
    with pytest.raises(StartupError, match="--max-model-len 2049 is more than its 2048"):
        find(scaled, max_model_len=2049)


def test_an_override_that_the_model_has_no_setting_for_is_refused(tiny_model):
    with pytest.raises(StartupError, match="sets max_position_embedding, which a llama"):
        find(tiny_model, hf_overrides={"max_position_embedding": 9})


@pytest.mark.parametrize(("family", "share"), [("phi3", 2 / 3), ("llama", 1.0)])
def test_longrope_is_settled_by_the_longest_request(family, share, tmp_path):
    """Transformers takes the long factors for every position of a long text, and the short ones for a short text."""
    pairs, original = int(6 * share), {"original_max_position_embeddings": 32}
    factors = {"short_factor": [1.5] * pairs, "long_factor": [8.0] * pairs, "partial_rotary_factor": share}
    rope = {"rope_type": "longrope", "rope_theta": 50.0, **factors, **original}
    save_tiny_model(tmp_path, family, rope_parameters=rope, pad_token_id=None, **original)
    tokens, short, long = [*range(50)], find(tmp_path), find(tmp_path, max_model_len=33)
    assert (short.context_length, long.context_length) == (32, 33)
    for checkpoint, length in (short, 20), (long, 50):
        expected = reference_logits(tmp_path, tokens[:length])[:20]
        torch.testing.assert_close(logits_of(checkpoint, tokens[:20]), expected, rtol=0, atol=1e-3)


def test_longrope_is_read_in_the_spelling_of_phi_4_mini(tmp_path):
    scaling = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    lengths = {"max_position_embeddings": 131_072, "original_max_position_embeddings": 4096}
    sizes = {"hidden_size": 3072, "num_attention_heads": 24, "partial_rotary_factor": 0.75}
    amend(tmp_path / "config.json", model_type="phi3", rope_scaling=scaling, rope_theta=1e4, **lengths, **sizes)
    short, long = find(tmp_path), find(tmp_path, max_model_len=32_000)
    assert (short.context_length, short.config.rope_parameters["long_factor"][0]) == (4096, 1)
    assert (long.context_length, long.config.rope_parameters["short_factor"][0]) == (32_000, 2)


@pytest.fixture
def bare(folder):
    """A checkpoint with no tokenizer."""
    for path in (*folder.glob("tokenizer*"), folder / "chat_template.jinja", folder / "generation_config.json"):
        path.unlink()
    amend(folder / "config.json", eos_token_id=2, vocab_size=2000)
    return folder


def spelled(vocabulary, tokens):
    return b"".join(vocabulary.tokens[token] for token in tokens).decode()


@pytest.mark.parametrize(("label", "has_prefix"), [("LlamaTokenizer", True), ("GemmaTokenizer", False), (None, True)])
def test_a_sentencepiece_model_is_enough(label, has_prefix, bare):
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    settings |= {"add_dummy_prefix": has_prefix, "remove_extra_whitespaces": False}
    with (bare / "tokenizer.model").open("wb") as file:
        lines = iter(["the cat sat on the mat, in two words"])
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, vocab_size=295, **settings)
    if label:
        amend(bare / "tokenizer_config.json", tokenizer_class=label, bos_token="<s>", eos_token="</s>")
    tokenizer, vocabulary = find(bare).tokenizer()
    tokens = tokenizer.backend_tokenizer.encode(TEXT).ids
    assert tokens == sentencepiece.SentencePieceProcessor(str(bare / "tokenizer.model")).encode(TEXT, add_bos=True)
    assert (spelled(vocabulary, tokens), vocabulary.stop_tokens) == (" " * has_prefix + TEXT, {2})


def save_tekken(folder, version):
    pieces = [*(bytes([byte]) for byte in range(256)), b"at", b"cat", b" cat"]
    sizes = {"default_vocab_size": 1259, "default_num_special_tokens": 1000}
    amend(
        folder / "tekken.json",
        config={"pattern": r" ?\p{L}+|\s+|.", "version": version, **sizes},
        vocab=[{"rank": rank, "token_bytes": base64.b64encode(one).decode()} for rank, one in enumerate(pieces)],
    )


def test_mistrals_tekken_file_is_enough(bare):
    save_tekken(bare, "v3")
    amend(bare / "tokenizer_config.json", chat_template="[INST]{{ messages[0].content }}")
    tokenizer, vocabulary = find(bare).tokenizer()
    assert tokenizer.backend_tokenizer.encode("a cat").ids == [1, 1000 + ord("a"), 1258]
    assert (spelled(vocabulary, tokenizer.encode(TEXT)), vocabulary.stop_tokens) == (TEXT, {2})
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "[INST]a"


OFFER, SYSTEM = '[AVAILABLE_TOOLS][{"a": "é"}][/AVAILABLE_TOOLS]', "[SYSTEM_PROMPT]S[/SYSTEM_PROMPT]"
LISTED, RESULT = '[{"name": "f", "arguments": {"b": 1}, "id": "ID"}]', "ID[TOOL_CONTENT]R"


@pytest.mark.parametrize(
    ("version", "first", "call", "result", "last"),
    [
        ("v3", "", LISTED, '{"content": "R", "call_id": "ID"}', f"{OFFER}[INST]S\n\n"),
        ("v7", SYSTEM, LISTED, RESULT, f"{OFFER}[INST]"),
        ("v11", SYSTEM, 'f[CALL_ID]ID[ARGS]{"b": 1}', RESULT, f"{OFFER}[INST]"),
        ("v13", SYSTEM + OFFER, 'f[ARGS]{"b": 1}', "R", "[INST]"),
    ],
)
def test_a_tekken_file_with_no_template_gets_the_format_of_mistral_common(version, first, call, result, last, bare):
    save_tekken(bare, version)
    messages = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "U"},
        {"role": "assistant", "tool_calls": [{"id": "ID", "function": {"name": "f", "arguments": {"b": 1}}}]},
        {"role": "tool", "tool_call_id": "ID", "content": "R"},
        {"role": "assistant", "content": "A"},
        {"role": "user", "content": "V"},
    ]
    prompt = find(bare).tokenizer()[0].apply_chat_template(messages, tools=[{"a": "é"}], tokenize=False)
    turns = f"[INST]U[/INST][TOOL_CALLS]{call}</s>[TOOL_RESULTS]{result}[/TOOL_RESULTS]A</s>"
    assert prompt == f"<s>{first}{turns}{last}V[/INST]"


def test_a_checkpoint_without_a_tokenizer_needs_another_ones(bare, tiny_model):
    with pytest.raises(StartupError, match=r"none of tokenizer\.json.*--tokenizer"):
        find(bare).tokenizer()
    assert len(find(bare, tokenizer=str(tiny_model)).tokenizer()[1]) == TOKENS


def test_a_byte_level_tokenizer_that_is_labelled_as_llamas_keeps_its_spaces(folder):
    amend(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    tokenizer, vocabulary = find(folder).tokenizer()
    assert spelled(vocabulary, tokenizer.backend_tokenizer.encode(TEXT).ids) == TEXT


@pytest.mark.parametrize(
    ("template", "cause"), [("a\n{% for m in messages %}{{ m.content }", "line 2: unexpected"), ("{{ a }}", "message")]
)
def test_a_chat_template_is_tried_at_start_up(template, cause, tiny_model):
    with pytest.raises(StartupError, match=f"--chat-template.*{cause}"):
        find(tiny_model, chat_template=template).tokenizer()


def test_sampling_defaults_come_from_the_generation_config_unless_it_is_turned_off(folder, tmp_path):
    amend(folder / "generation_config.json", temperature=0.6, top_k=20, top_p=None, max_new_tokens=9, num_beams=1)
    amend(tmp_path / "generation_config.json", min_p=0.1)
    assert sampling_defaults(find(folder)) == {"temperature": 0.6, "top_k": 20, "max_tokens": 9}
    assert sampling_defaults(find(folder, generation_config=str(tmp_path))) == {"min_p": 0.1}
    off = find(folder, generation_config="vllm", override_generation_config={"top_p": 0.5})
    assert (sampling_defaults(off), off.tokenizer()[1].stop_tokens) == ({"top_p": 0.5}, {END, TURN})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"override_generation_config": {"top_p": 2}}, "top_p cannot be 2"),
        ({"override_generation_config": {"temprature": 1}}, "cannot set temprature"),
        ({"generation_config": "nowhere"}, "nowhere: No such file"),
    ],
)
def test_a_bad_generation_config_is_refused(options, cause, tiny_model):
    with pytest.raises(StartupError, match=cause):
        sampling_defaults(find(tiny_model, **options))
