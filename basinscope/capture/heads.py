"""The shape of a model's attention heads, from its config, so that a store can be planned without the weights."""

from collections.abc import Callable
from typing import Any

from basinscope.store.schema.manifest import HeadShape


def get_head_shape(get_setting: Callable[[str], Any], model_width: int) -> HeadShape:
    """The heads of Gemma and Qwen3 do not add up to `model_width`, and DeepSeek's values are narrower than its keys."""
    count = get_setting("num_attention_heads") or get_setting("n_head") or 1
    return HeadShape(count=count, width=get_setting("v_head_dim") or get_setting("head_dim") or model_width // count)
