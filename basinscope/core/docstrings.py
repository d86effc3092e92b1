"""Descriptions of the parameters that several public functions share, and the decorator that inserts them."""

import re
from annotationlib import Format
from collections.abc import Callable
from inspect import cleandoc, signature

_SHARED_PARAMETERS = """
store
    A store's path or URL, or an open `Store`.
layer
    `3`, `"3,5,8"`, `"0-11"`, `"embed"`, `"all"` or a list. None selects the layer nearest two thirds of the depth.
tokens
    The stored token choice, such as `"last"` or `"mean"`. None selects `"last"`.
site
    The stored site: `"resid"`, `"attn"`, `"mlp"` or `"heads"`. None selects `"resid"` if it is stored.
where
    Row filters of the form `"column=value"`, one or a list. `==` matches one spelling exactly. `!=` excludes a value,
    and `<`, `<=`, `>` and `>=` compare numbers.
space
    The space of the vectors: `"raw"` for the stored vectors, or `"codes"` for an SAE's codes. `"standardized"`,
    `"cosine"` and `"whitened"` transform those before distances are measured. `"pca"` and `"umap"`, where accepted,
    are projections. None selects `"raw"`, or `"codes"` if `sae` is given.
sae
    The name of the SAE whose stored codes are used. It is required only if the store has several.
max_points
    Above this number of points, the fit uses a seeded sample of half as many.
remove
    Regress this column out of the vectors first: its value if it is numeric, and otherwise its one-hot code.
keep_outliers
    Also fit on first tokens, and on rare rows whose norm exceeds 10 times the median.
seed
    The seed of every random choice.
by
    Group the prompts by this column. None groups them by basin. An `analyze` function reads the vectors that a saved
    column came from, where `layer`, `tokens`, `site` and `space` are None.
eps
    Recompute the basins with this DBSCAN radius. If `eps`, `min_samples`, `method` and `basin_sample` are all None,
    the basins are those of the last `analyze_basins`.
min_samples
    Recompute the basins with this minimum number of prompts per core neighborhood.
method
    Recompute the basins with this clustering algorithm.
basin_sample
    Recompute the basins with this `(max_points, seed)`.
pairs
    Pairs of prompt ids. None selects pairs between and within the largest basins or groups.
between
    Two basins, or two values of the column `by`. None selects the two largest.
direction
    A saved direction's name, a `.npy` or `.safetensors` file, or an array.
prompts
    The text of one prompt, or a list of texts.
prompt_file
    A file, URL or DataFrame of prompts, or a list of files.
text_column
    The column that holds the prompts' text. None selects `text` or `prompt`.
template
    Builds each prompt from its columns, as in `"The capital of {country} is"`. A field may be a path, such as
    `{fact.subject}` or `{choices[0]}`. `{{` and `}}` are literal braces.
chat
    Apply the model's chat template.
system
    The system message, with fields as in `template`. None selects a `system` column. It requires `chat`.
prefill
    The start of the assistant's message, with fields as in `template`. It requires `chat`.
chat_options
    Variables for the chat template, such as `{"enable_thinking": False}`.
truncate
    Truncate prompts to the model's context length.
raw
    Do not apply the store's chat template and `template` to the prompts.
metric
    A function of the next token's logits, by name or as a callable. None selects `"logit-diff"` if `against` is given,
    `"prob"` if only `target` is given, and otherwise `"kl"`.
target
    The answer's text for the metric, including any leading space, or a list of alternatives.
against
    The answers that `"logit-diff"` compares `target` with.
target_column
    The column of each prompt's own answer, of one token or several. It replaces `target`.
against_column
    The column of the answer that `"logit-diff"` compares it with. It replaces `against`.
answer_prefix
    The text before each answer of a column. None adds a space where the model finds the answers likelier with it.
at
    The steered tokens: `"once"` at the prompt's last token, `"onward"` from it, only the `"newest"` token before each
    prediction, `"all"`, or a name that `capture_prompts` reads, such as `"span:COLUMN"` or `"span-end:COLUMN"`.
ablate
    Also remove the component along `direction`, at all the selected layers together. It applies at every position,
    unless `at` names tokens of the prompt.
direction_layer
    Use this layer's vector of `direction` at every selected layer. None uses each layer's own.
alpha
    The steering coefficient: the norm of the added vector.
relative
    Interpret coefficients as fractions of the residual stream's norm.
read_at
    Take the direction from the steered block's `"output"`, or from its `"input"`.
below
    The threshold is crossed when the metric is below this value.
above
    The threshold is crossed when the metric is above this value.
fraction
    The threshold is this fraction of the baseline value.
reverse
    Steer against the direction.
max_alpha
    The largest coefficient to search. None selects 4 times the residual stream's norm.
step
    The step of the search grid. None selects 1/16 of the residual stream's norm.
max_new_tokens
    The maximum number of tokens to decode.
allow_other_model
    Accept an SAE or an adapter that was trained for another model, such as the base of a fine-tune.
model
    A Hugging Face name, a directory, or the result of `load_model`. None selects the store's model.
revision
    The model's branch, tag or commit.
adapter
    A LoRA adapter to merge into the weights: a directory, or a Hugging Face name with an optional `@revision`. With a
    store, None selects the store's adapter.
device
    `"auto"`, `"cpu"`, `"cuda"` or `"mps"`.
dtype
    The dtype of the weights. `"auto"` selects float32 on a CPU, and the checkpoint's dtype on a GPU.
trust_remote_code
    Allow the model's repository to run its own code.
progress
    Show progress on stderr.
"""
_PARAMETERS_SECTION = re.compile(r"(?:Parameters\n-+\n(.*?)\n\n)?(?=(?:Returns|Yields)\n---)", re.DOTALL)


def parse_entries(section: str) -> dict[str, str]:
    """Map each name in a numpydoc section to its indented description."""
    return dict(re.findall(r"^(\S.*)((?:\n {4}.*)+)", section, re.MULTILINE))


def document_parameters[F: Callable[..., object]](function: F) -> F:
    """Complete the docstring's Parameters section with the shared descriptions, in the order of the signature.

    The docstring describes only the parameters that are specific to the function, or that mean something else in it.
    """
    docstring = cleandoc(function.__doc__ or "")
    if section := _PARAMETERS_SECTION.search(docstring):  # python -OO removes docstrings
        entries = parse_entries(_SHARED_PARAMETERS) | parse_entries(section[1] or "")
        names = signature(function, annotation_format=Format.FORWARDREF).parameters
        body = "\n".join(name + entries[name] for name in names if name in entries)
        function.__doc__ = (
            f"{docstring[: section.start()]}Parameters\n----------\n{body}\n\n{docstring[section.end() :]}"
        )
    return function
