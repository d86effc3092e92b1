"""Tiny random checkpoints of many families, with a byte tokenizer that adds BOS and has a chat template."""

import warnings
from contextlib import contextmanager
from copy import deepcopy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

BOS, END, VOCABULARY, WIDTH, BLOCKS, CONTEXT = 0, 1, 260, 32, 4, 200
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}]{{ message.content | trim }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if thinking %}(hm){% endif %}{% endif %}"
)

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": BLOCKS,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # large enough for the context to affect a token's state
    "bos_token_id": BOS,
    "eos_token_id": END,
    "pad_token_id": END,
}
_CONTEXT_CONFIG = {"max_position_embeddings": CONTEXT}
_GROUPED_QUERY = {**_CONTEXT_CONFIG, "intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
_MIXED_ATTENTION = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2}
_SHARED_KV = {
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCABULARY,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}

PACKED = {
    "gpt2": _CONTEXT_CONFIG,
    "gpt_neox": {**_CONTEXT_CONFIG, "intermediate_size": 48},
    "gptj": {**_CONTEXT_CONFIG, "rotary_dim": 4},
    "opt": {**_CONTEXT_CONFIG, "ffn_dim": 48, "word_embed_proj_dim": WIDTH, "init_std": 0.2},
    "llama": _GROUPED_QUERY,
    "qwen3": {**_GROUPED_QUERY, **_MIXED_ATTENTION, "use_sliding_window": True},
    "mistral": {**_GROUPED_QUERY, "sliding_window": 5},
    "mixtral": {**_GROUPED_QUERY, "sliding_window": 5, "num_local_experts": 4},
    "gemma2": {**_GROUPED_QUERY, **_MIXED_ATTENTION, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": {**_GROUPED_QUERY, **_MIXED_ATTENTION, "query_pre_attn_scalar": 8},
    "gemma4_text": {**_GROUPED_QUERY, **_MIXED_ATTENTION, **_SHARED_KV},
    "gpt_oss": {
        **_GROUPED_QUERY,
        **_MIXED_ATTENTION,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": _ROPE,
    },
    "phi3": {
        **_CONTEXT_CONFIG,
        "intermediate_size": 48,
        "original_max_position_embeddings": 12,
        "rope_parameters": _LONG_ROPE,
    },
}
UNPACKED = {
    "bloom": {},
    "falcon": {**_CONTEXT_CONFIG, "alibi": True},
    "mamba": {"state_size": 4},
}
FAMILIES = PACKED | UNPACKED
# The engine's own tests do not run on these.
_OTHER_FAMILIES = {
    "phi": {**_CONTEXT_CONFIG, "intermediate_size": 48},
    "qwen2": _GROUPED_QUERY,
    "qwen3_moe": {**_GROUPED_QUERY, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen3_5_text": {**_GROUPED_QUERY, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "olmo2": _GROUPED_QUERY,
    "smollm3": _GROUPED_QUERY,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
_VISION_BLOCKS = {"num_hidden_layers": BLOCKS, "num_attention_heads": 2, "image_size": 8}
IMAGE_TEXT_FAMILIES = {
    # As in Gemma 3 27B, the vision tower has a list of layers too.
    "gemma3": {
        "text_config": _COMMON | FAMILIES["gemma3_text"],
        "vision_config": _VISION | _VISION_BLOCKS,
        "mm_tokens_per_image": 4,
        "initializer_range": 0.2,
    },
    "mistral3": {
        "text_config": _COMMON | FAMILIES["mistral"] | {"model_type": "mistral"},
        "vision_config": _VISION | _VISION_BLOCKS | {"model_type": "pixtral"},
    },
    "qwen3_vl": {
        "text_config": _COMMON | _GROUPED_QUERY | {"rope_parameters": _ROPE | {"mrope_section": [4, 2, 2]}},
        "vision_config": _VISION
        | {"depth": BLOCKS, "num_heads": 2, "out_hidden_size": WIDTH, "deepstack_visual_indexes": [1]},
    },
}
ALL_FAMILIES = FAMILIES | _OTHER_FAMILIES | IMAGE_TEXT_FAMILIES


def create_byte_tokenizer(post_template="<s> $A", chat_template=CHAT_TEMPLATE):
    vocabulary = {token: i for i, token in enumerate(["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        post_template, special_tokens=[("<s>", BOS), ("</s>", END)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=chat_template
    )


def save_multimodal_gemma(directory):
    return save_checkpoint("gemma3", directory)


def get_auto_class(family):
    return AutoModelForImageTextToText if family in IMAGE_TEXT_FAMILIES else AutoModelForCausalLM


def save_checkpoint(family, directory, *, seed=0, change=None, config=None, **tokenizer_options):
    """`change(network)` may modify the weights before they are saved, and `config` overrides the family's settings."""
    torch.manual_seed(seed)
    settings = (
        ({"eos_token_id": END} if family in IMAGE_TEXT_FAMILIES else _COMMON) | ALL_FAMILIES[family] | (config or {})
    )
    network = get_auto_class(family).from_config(AutoConfig.for_model(family, **deepcopy(settings)))
    if change:
        with torch.no_grad():
            change(network)
    network.save_pretrained(directory)
    create_byte_tokenizer(**tokenizer_options).save_pretrained(directory)
    return directory


@contextmanager
def ignore_peft_warnings():
    """peft warns when it corrects a setting, and about merging, which a reference model never does."""
    with warnings.catch_warnings():
        for message in "fan_in_fan_out", "Model has `tie_word", "`lora_bias=True`", "Setting `save_embedding_layers`":
            warnings.filterwarnings("ignore", message)
        yield


@ignore_peft_warnings()
def save_adapter(base_directory, directory, *, seed=0, **settings):
    """A random LoRA adapter of the checkpoint in `base_directory`. `settings` go to `LoraConfig`."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    config = LoraConfig(
        **{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    )
    auto_class = get_auto_class(AutoConfig.from_pretrained(base_directory).model_type)
    peft_model = get_peft_model(auto_class.from_pretrained(str(base_directory)), config)
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, peft_model.parameters()):
            weight.add_(0.1 * torch.randn_like(weight))
    peft_model.save_pretrained(directory)
    return directory
