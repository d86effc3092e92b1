"""The Jacobian lens beside plain hooks. As a script, it counts the banking77 intents that each lens names.

An intent is named if one of the top 10 tokens shares its first four letters with one of the intent's five TF-IDF
keywords. The texts and the step were tuned on split 0 alone.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import MODELS, Row, get_data_path, show, time_alternately
from sklearn.feature_extraction.text import TfidfVectorizer
from transformers import AutoModelForCausalLM

import basinscope
from basinscope.injection.lens import jacobian

LAYERS = {"GPT-2": 2, "SmolLM2": 6}
SPLIT_COUNT = 3


def read_intents(split: int) -> pd.DataFrame:
    table = pd.read_csv(get_data_path("banking77_test.csv"))
    intents = sorted(set(table["category"]))[split::SPLIT_COUNT]
    return table[table["category"].isin(intents)].groupby("category").head(15)


def count_named_intents(table: pd.DataFrame, tokens: dict[str, list[str]]) -> int:
    documents, vectorizer = table.groupby("category")["text"].agg(" ".join), TfidfVectorizer(stop_words="english")
    weights = vectorizer.fit_transform(documents).toarray()
    keywords = vectorizer.get_feature_names_out()[np.argsort(-weights)[:, :5]]
    return sum(
        any(len(text := token.strip().lower()) > 2 and text[:4] == word[:4] for token in tokens[name] for word in words)
        for name, words in zip(documents.index, keywords, strict=True)
    )


@torch.inference_mode()
def rank_with_hooks(network, layer: int, texts: list[list[int]], vectors: np.ndarray, step: float):
    """The peer: two batched passes for each vector, with the head applied once, to their difference."""
    block = next(m for m in network.base_model.children() if isinstance(m, torch.nn.ModuleList))[layer]
    token_ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, texts)), batch_first=True)
    is_edited, means = (torch.arange(token_ids.shape[1]) > 0)[:, None], []
    for vector in torch.tensor(vectors, dtype=torch.float32):
        for sign in 1, -1:
            offset = is_edited * (sign * step * vector / vector.norm())
            with block.register_forward_hook(lambda _, __, hidden, offset=offset: hidden + offset):
                states = network.base_model(token_ids, use_cache=False).last_hidden_state
            means.append(sum(row[len(ids) // 2 : len(ids)].mean(0) for row, ids in zip(states, texts, strict=True)))
    return network.get_output_embeddings()(torch.stack(means[::2]) - torch.stack(means[1::2])).topk(10).indices


def generate_rows() -> Iterator[Row]:
    name, vector_count = "GPT-2", 6
    model, network = basinscope.load_model(MODELS[name]), AutoModelForCausalLM.from_pretrained(MODELS[name])
    texts = model.tokenizer(list(jacobian.NEUTRAL_TEXTS)).input_ids
    with tempfile.TemporaryDirectory() as directory:
        table = pd.read_csv(Path(basinscope.__file__).parent / "studies" / "data" / "topics.csv").head(vector_count)
        basinscope.capture_prompts(table, model, path := Path(directory) / "s", layer="2,8", tokens="mean")
        for layer in 2, 8:
            vectors, top_counts = basinscope.open(path).vectors(layer), iter(range(10, 100))
            runs = {
                # A new `top` misses the result cache.
                "ours": lambda layer=layer, top_counts=top_counts: basinscope.inject_lens(
                    path, layer=layer, method="jacobian", top=next(top_counts), model=model
                ),
                "hooks": lambda layer=layer, vectors=vectors: rank_with_hooks(
                    network, layer, texts, vectors - vectors.mean(0), 30
                ),
            }
            seconds = time_alternately(runs, 2)
            work = f"Jacobian lens, {name}, {vector_count} vectors at layer {layer}"
            yield Row(work, seconds["ours"], "batched hooks on the same texts", seconds["hooks"])


def measure_split(name: str, model, split: int, directory: Path) -> dict[str, object]:
    table, layer = read_intents(split), LAYERS[name]
    basinscope.capture_prompts(table, model, path := directory / f"{name}-{split}", layer=layer, tokens="mean")
    rows = basinscope.inject_lens(path, by="category", method="jacobian", top=10, model=model).rows
    tokens = {"Jacobian": rows.groupby("id")["token"].agg(list).to_dict()}
    # The command's logit lens does not subtract the overall mean, so it would not read the same vectors.
    states = basinscope.open(path).vectors(layer)
    centroids = pd.DataFrame(states - states.mean(0)).groupby(table["category"].to_numpy()).mean()
    token_ids = model.apply_output_head(centroids.to_numpy(), lambda logits, _: logits.topk(10).indices)
    texts = [[model.tokenizer.decode([index]) for index in row] for row in token_ids.tolist()]
    tokens["logit"] = dict(zip(centroids.index, texts, strict=True))
    counts = {method: count_named_intents(table, method_tokens) for method, method_tokens in tokens.items()}
    return {"model": name, "layer": layer, "split": split, "intents": len(centroids), **counts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, nargs="+", default=range(SPLIT_COUNT), choices=range(SPLIT_COUNT))
    splits = parser.parse_args().splits
    with tempfile.TemporaryDirectory() as directory:
        for name in LAYERS:
            model = basinscope.load_model(MODELS[name])
            show([measure_split(name, model, split, Path(directory)) for split in splits])


if __name__ == "__main__":
    main()
